"""Layers over `Replica` for Hugging Face's Trainer, Lightning and Accelerate. Each needs its own extra."""
