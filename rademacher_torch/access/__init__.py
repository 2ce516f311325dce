"""Reads the user's model and data without changing either."""
