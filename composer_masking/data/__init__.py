"""The loader ``masked_finetuning``: records, then rows, then tokens, then batches."""
