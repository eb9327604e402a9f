"""Ground-truth boxes: one type, and a reader for each format that data sets come in."""
