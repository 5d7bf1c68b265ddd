"""Reaching, from another host, a server that asks nobody who they are: a store, a Manager or the Lighthouse.

Such a server listens on loopback. A *gate* listens in its place on the host's address, at the same port. On a
client's host, an *entrance* listens on loopback, and makes a proven connection to the gate for each client:

    client -- entrance ==== proven ==== gate -- server

A client that cannot be given another address connects to the gate itself. The gate then asks the client's
host, over a proven connection, whether that client belongs to the job's user. See `ident.py`.

The invariant: no byte passes a gate, either way, before a holder of the key has answered for its connection.
"""
