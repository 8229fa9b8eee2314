"""Model inputs on disk, and batches of them."""
