"""The commands `init` and `train`, which lead from a file to a model."""
