"""Opens a model with its own library."""
