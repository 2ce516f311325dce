"""Rademacher complexity and generalization bounds for PyTorch."""
