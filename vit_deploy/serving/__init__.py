"""The HTTP server, and model repositories for Triton."""
