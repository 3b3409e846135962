"""How each result is printed: by its command, and when Python or a notebook shows it."""
