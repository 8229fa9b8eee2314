"""The closed-form batch correction."""
