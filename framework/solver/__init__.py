"""Optimizers, learning-rate schedules, clipping and precision."""
