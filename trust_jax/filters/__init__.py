"""Pure maths, with no notion of a detector."""
