"""The offline page that `explore` writes."""
