"""SegFormer B0-B5 (Xie et al., 2021), written to be as quick to differentiate as to run."""
