"""Actors on meshes of supervised processes. The public names are exported by `otptorch`."""
