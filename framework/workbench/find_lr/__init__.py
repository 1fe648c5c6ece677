"""`visionrig find-lr`: the learning-rate range test."""
