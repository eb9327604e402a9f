"""Networks in Flax NNX, loaded from Hugging Face checkpoints."""
