"""One thin Composer algorithm per YAML key."""
