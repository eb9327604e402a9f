"""The streaming jobs: detect, record and replay."""
