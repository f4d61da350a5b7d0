"""One exact step, under any trainer. Start reading at ``engine.py``."""
