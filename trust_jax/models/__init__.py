"""Networks in Flax NNX, built straight from Hugging Face checkpoints."""
