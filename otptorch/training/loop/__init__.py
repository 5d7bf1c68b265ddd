"""The training loop that a user or TorchTitan runs: `Replica`, its data and its sync algorithms."""
