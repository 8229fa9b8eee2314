"""Gene-level analysis on names and arrays: symbols, chromosome arms, clustering and enrichment."""
