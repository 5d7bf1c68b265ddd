"""The protocol of a job, as state machines with no I/O. docs/reference/architecture.md explains it."""
