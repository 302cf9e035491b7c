"""How the processes of a job find each other, whoever started them."""
