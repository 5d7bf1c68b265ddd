"""Actors and meshes of them: supervised processes that others call by name.

what users hold      actor.py, mesh.py, handle.py, shape.py, sharded.py, buffer.py, background.py
in the controller    attempts.py runs the processes; directory.py and listing.py know where each listens
in a caller          calls.py has the verbs; route.py finds an actor, and watch.py hears of its end
in an actor          serve.py is its main loop, inbox.py its mailbox, and spmd.py its process group
                     aio/ lets its endpoints use asyncio
between them         packing.py and tensors.py turn values into bytes, which go straight to the actor;
                     exceptions.py carries what an endpoint raised
in all three         deadlock/ finds actors that wait for each other
"""
