"""`visionrig profile`: times the loader and the model, and names the bottleneck."""
