"""Video, recordings, labels, data sets and synthetic drift."""
