"""A number, such as the length of a stay."""
