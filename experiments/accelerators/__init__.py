"""Compiles the networks and methods for accelerators that this machine need not have."""
