"""How the agents and processes of a detached run outlive one controller, and pass to the next."""
