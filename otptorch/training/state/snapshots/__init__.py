"""A lone replica's snapshots in its agents' memory. The rules are in protocol/snapshots.py."""
