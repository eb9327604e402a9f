"""The layers of the TRUST paper. Section numbers and symbols in this package are the paper's."""
