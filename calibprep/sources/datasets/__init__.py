"""The readers of data sets: which images they name, and what they say of them."""
