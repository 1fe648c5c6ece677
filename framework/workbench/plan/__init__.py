"""`plan`: derives a config from a dataset, by the rules that its task brings."""
