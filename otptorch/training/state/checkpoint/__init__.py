"""Saving the state to disk, and reading it back. docs/reference/training.md describes the format."""
