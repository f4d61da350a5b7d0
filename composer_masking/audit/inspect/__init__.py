"""`composer-masking inspect`: what a config trains on, and what its loader loses."""
