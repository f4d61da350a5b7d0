"""Objectives that take the place of a model's own loss, each a term over log-probabilities."""
