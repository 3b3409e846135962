"""Weights as training leaves them: files, runs, adapters and heads."""
