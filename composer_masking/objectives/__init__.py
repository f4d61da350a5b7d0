"""Per-token and per-example objectives in plain PyTorch."""
