"""Estimates of the complexity, one in each file. ``registry`` lists them."""
