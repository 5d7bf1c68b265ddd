"""Adding up gradients within a replica, and averaging them or the weights between replicas."""
