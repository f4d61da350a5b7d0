"""Beneath a loss that the trainer computes itself: only the bodies of its models are ours."""
