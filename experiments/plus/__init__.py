"""The measurements of trust_plus that docs/results.md reports."""
