"""The stored model and its configuration."""
