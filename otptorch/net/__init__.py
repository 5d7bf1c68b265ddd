"""What every connection of a job has in common: listening, proving membership, and moving bytes."""
