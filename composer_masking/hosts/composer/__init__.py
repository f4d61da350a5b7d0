"""The engine under Composer's Trainer. Start reading at ``step.py``."""
