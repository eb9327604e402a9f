"""Measures what the pixels add: on labelled clips, in real weather and with a camera."""
