"""Grounding DINO (Liu et al., 2023) and MM-Grounding-DINO (Zhao et al., 2024)."""
