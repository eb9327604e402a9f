"""The layers of the default method, trust_plus."""
