"""Test-time adaptation for semantic segmentation. Start at `presets`, which chain `links`."""
