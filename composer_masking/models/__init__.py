"""Ready ComposerModels for PPO and KTO, and the parts to write others from."""
