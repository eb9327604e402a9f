"""absl front ends, with no logic of their own."""
