"""Answers drawn on their photographs, with Pillow and NumPy alone."""
