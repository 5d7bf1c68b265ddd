"""What the training state is, and how it is healed and saved."""
