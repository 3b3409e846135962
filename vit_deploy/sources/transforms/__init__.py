"""A source's transform from an image to a tensor, and the `Preprocessing` that does the same."""
