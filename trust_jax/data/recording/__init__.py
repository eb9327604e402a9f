"""A detector's outputs on one video, saved so that any method can be replayed on them."""
