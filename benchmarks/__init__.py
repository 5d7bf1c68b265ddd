"""otptorch beside its peers, measured from outside. `python -m benchmarks --help` lists the rows."""
