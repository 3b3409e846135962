"""Prediction for many files, in one process or on Ray."""
