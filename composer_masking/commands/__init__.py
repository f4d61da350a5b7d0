"""The commands `init`, `check` and `train`, up to the point where each needs a trainer."""
