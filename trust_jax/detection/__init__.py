"""Adaptation methods for detectors, and the parts they are composed of."""
