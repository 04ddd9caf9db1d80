"""Data sources, and the loaders that feed training."""
