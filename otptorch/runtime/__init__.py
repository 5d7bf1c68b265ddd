"""Processes: the agent, the fork server, the wire between them and the controller, and their specs."""
