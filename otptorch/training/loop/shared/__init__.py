"""What all replicas do together, apart from training: meetings, evaluation and calls from outside."""
