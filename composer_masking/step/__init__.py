"""One training step: plan it, scale its losses, and attach both to the Trainer."""
