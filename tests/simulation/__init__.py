"""The real roster and replica machines, run against each other with no processes, sockets or torch.

A seed fixes a job's shape, its faults, and the order of everything that the real transports leave open.
world.py schedules and injects, ranks.py stands in for a rank's shell, collectives.py for NCCL at its worst,
and checks.py holds the invariants.
"""
