"""asyncio inside an actor, whose own engine is Trio.

loop.py is an asyncio event loop that a Trio task turns. runner.py lets one coroutine await either library.
"""
