"""Work-arounds for faults in what we depend on. Each module names the versions that it applies to."""
