"""From a model's last hidden states to one prediction per target."""
