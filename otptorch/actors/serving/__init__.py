"""What runs inside an actor's process.

serve.py is its main loop, inbox.py its mailbox, and spmd.py its process group in a distributed mesh.
"""
