"""The loaders, their worker processes, and the Prefetcher."""
