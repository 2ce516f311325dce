"""Benchmarks. Each module runs with ``python -m benchmarks.NAME`` from the repository root."""
