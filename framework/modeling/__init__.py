"""Backbones and models."""
