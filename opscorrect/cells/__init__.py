"""The cell table: identity, design and labels."""
