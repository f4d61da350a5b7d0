"""The data behind ``masked_finetuning``: records, then rows, then tokens, then batches."""
