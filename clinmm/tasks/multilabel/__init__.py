"""Several phenotypes, of which a stay may have any."""
