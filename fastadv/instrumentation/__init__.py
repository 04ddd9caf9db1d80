"""Intercepts the torch calls of a model's forward pass, to analyse or change it without editing the model."""
