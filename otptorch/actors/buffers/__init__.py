"""The two ends of an RdmaBuffer.

owner.py serves a process's memory, user.py reads and writes another's, and wire.py has their messages.
"""
