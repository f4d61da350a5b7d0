"""A host connects the engine to one trainer."""
