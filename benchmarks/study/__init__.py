"""Sets the linearized estimate against the true generalization gap of many small models."""
