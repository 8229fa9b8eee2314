"""Gene profiles and the test against the negative controls."""
