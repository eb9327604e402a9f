"""What a run stores: its folder, manifest, outputs, checkpoint and saved state."""
