"""Timing, and reports of it."""
