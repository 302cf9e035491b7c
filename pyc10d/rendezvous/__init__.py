"""How the processes of a job find each other, whoever started them.

`connect` asks `launcher` for the rank and the size, and chooses a rendezvous. In each, rank 0 runs
a `server` and the others a `client`. They differ in how the clients learn the server's address:
it is known beforehand, or comes `via_store` or over `mpi`. `join` then turns any rendezvous into a
started context.

A `newcomer` to a running job instead dials the members in a `join_address`, each of which has a
`join_server`.
"""
