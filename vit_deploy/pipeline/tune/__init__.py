"""`tune` and the steps that are its own."""
