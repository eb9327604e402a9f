"""Ground-truth boxes, and how they are lined up with the frames that a detector saw."""
