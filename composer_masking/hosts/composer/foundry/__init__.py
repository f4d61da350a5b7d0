"""All that needs llm-foundry: building what a YAML describes, its own loaders, and `train`."""
