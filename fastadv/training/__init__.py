"""Training: configuration, the step engine, the trainer, validation and checkpoints."""
