"""The offline pass, which improves any method's tracks with the help of later frames."""
