"""Supervision trees on Trio: specs, exit reasons, the restart policy and the supervisor."""
