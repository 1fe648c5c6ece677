"""`visionrig check-model`: tests a model against its contract, before a long run."""
