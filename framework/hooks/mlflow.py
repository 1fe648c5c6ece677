"""The hook `mlflow`."""
