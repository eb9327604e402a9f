"""Test-time adaptation for semantic segmentation. `methods` composes the other modules."""
