"""Attention for a flat row: over its prefix tree, and over the keys kept from other rows."""
