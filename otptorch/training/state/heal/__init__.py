"""Copying the state from a live replica, the donor, to one that lacks it, the joiner."""
