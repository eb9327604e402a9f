"""Other tools' files of labels and detections: a module for each format, and their registry."""
