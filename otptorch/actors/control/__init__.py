"""The controller's part of a mesh. No call passes through it.

attempts.py runs the processes, listing.py knows where each listens, and directory.py tells that to callers.
"""
