"""The protocol of a job, as state machines with no I/O. docs/architecture.md explains it."""
