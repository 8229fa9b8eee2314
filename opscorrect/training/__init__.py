"""Gradient descent: the training step, the trainer and the pipeline of `train`."""
