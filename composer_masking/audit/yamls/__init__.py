"""Read an llm-foundry YAML, and build its tokenizer and loader."""
