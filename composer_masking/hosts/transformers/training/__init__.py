"""The commands without llm-foundry: a config on the Transformers Trainer, with the engine."""
