"""Reading what a replica has been dealt: from a dataset with indices, from a stream, or from any source."""
