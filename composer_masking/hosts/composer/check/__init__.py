"""`composer-masking check`: replay fixed rows at several cuts, and compare with a reference."""
