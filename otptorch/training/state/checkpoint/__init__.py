"""Saving the state to disk, and reading it back. docs/training.md describes the format."""
