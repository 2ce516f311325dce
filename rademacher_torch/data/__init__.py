"""Batches, the examples that are kept, and the record of rows."""
