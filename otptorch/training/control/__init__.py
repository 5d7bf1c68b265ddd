"""The parts of a training job that run in the controller."""
