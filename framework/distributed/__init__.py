"""Several processes: starting them, what they say to each other, and the model that they share."""
