"""Actors and meshes of them: supervised processes that others call by name.

The files here are what users hold. Two serve them all: current.py knows which actor this process is, and
blocking.py lets code that does not run Trio wait for a call. The folders hold the machinery:

    control/      in the controller: running a mesh's processes, and knowing where each listens
    caller/       in a caller: finding an actor, sending to it, and hearing of its end
    serving/      in an actor: its main loop, its mailbox and its process group
    aio/          in an actor: letting its endpoints use asyncio
    transport/    between them: sockets, and turning values and exceptions into bytes
    buffers/      the two ends of an RdmaBuffer
    deadlock/     finding actors that wait for each other
"""
