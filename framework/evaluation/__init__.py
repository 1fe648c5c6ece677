"""Evaluators, and the pass that feeds them."""
