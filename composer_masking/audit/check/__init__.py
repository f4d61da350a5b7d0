"""The logic of `check`: replay a step in several cuts, and compare each with a second opinion."""
