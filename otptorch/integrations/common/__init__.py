"""What the integrations share: one run of a framework's loop, its batches, and who writes."""
