"""Array mathematics, with no knowledge of screens."""
