"""TorchTitan as a workload."""
