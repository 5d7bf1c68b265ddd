"""Compiled modules, built from cyext/."""
