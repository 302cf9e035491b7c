"""What the ranks of test_torch_backend.py do. Only they import these modules, and so torch."""
