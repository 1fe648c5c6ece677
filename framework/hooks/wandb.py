"""The hook `wandb`."""
