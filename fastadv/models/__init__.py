"""Built-in networks, and the loading and adaptation of a user's model and weights."""
