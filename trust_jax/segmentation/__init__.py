"""Test-time adaptation for semantic segmentation. Start at `methods`, which chains `links`."""
