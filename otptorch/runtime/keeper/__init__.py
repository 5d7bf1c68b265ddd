"""Memory that an agent keeps for its processes, so that it outlives them. The agent never looks inside.

A *block* is a memfd with a name. It begins with a *label*, which the controller can ask for. A process of the
same host maps the block and writes to it, with no further word to the agent. A process of another host sends
or fetches the block's bytes. Each block belongs to a *generation*, so that an order to forget old blocks does
no harm however late it comes.

Invariants:

1. Whoever writes a block clears its label first, and sets it last. So a label stands for whole contents.
2. A block never shrinks, so no access through a mapping can raise SIGBUS. Freeing one only empties it.
3. Both ends prove that they hold the job's key before anything else is read.

A keeper works on threads of its own, and needs neither the agent's event loop nor a controller.
"""
