"""Finding actors that wait for each other in a cycle, and ending one of their waits with `Deadlock`.

An actor handles one message at a time. So while its endpoint or its constructor waits for a call, it holds up
all who wait for it. A wait goes through these states, of which a quick call sees only the first:

    running      only its own process knows of it (waits.py)
    reported     it has lasted, so the controller knows whom it waits for
    suspected    it is in a cycle (graph.py), so the controller asks the actor to confirm it (detector.py)
    confirmed    the actor has heard from each actor that it waits for since then, and still waits
    broken       all waits of the cycle are confirmed, and this is the one that raises

Reports can be stale, and an answer can be on its way. But a confirmed wait was unanswered at the moment when
the cycle was suspected. So all of a cycle's waits held at one moment, and none of them could ever end.
"""
