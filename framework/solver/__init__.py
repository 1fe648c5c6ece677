"""Optimizers, learning-rate schedules, gradient clipping and mixed precision."""
