"""Estimators and the array operations under them, with no notion of a detector."""
