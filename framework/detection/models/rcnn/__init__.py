"""The R-CNNs, with their two stages."""
