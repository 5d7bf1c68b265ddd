"""Running unchanged torchrun and TorchFT scripts."""
