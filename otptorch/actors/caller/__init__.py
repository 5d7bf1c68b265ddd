"""What a process needs in order to call actors.

route.py asks where an actor is, client.py keeps the connection to it, and watch.py hears of its end.
"""
