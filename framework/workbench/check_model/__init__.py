"""`check-model`: a model against its contract, before a long run."""
