"""Fits copies of a model to random labels. docs/fitting.md describes the method."""
