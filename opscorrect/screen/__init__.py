"""Plates, tiles and tables as users bring them."""
