"""The tables and figures of the segmentation paper, training, and the benchmark."""
