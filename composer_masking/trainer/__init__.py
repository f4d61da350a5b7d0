"""The link to Composer's Trainer. Start reading at ``step.py``."""
