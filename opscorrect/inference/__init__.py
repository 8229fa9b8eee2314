"""Application of a trained run to a screen."""
