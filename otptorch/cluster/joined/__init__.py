"""Hosts on each of which the user has run `otptorch launch`, and which join one of their number."""
