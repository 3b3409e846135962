"""Image sets, and comparison with the reference on them."""
