"""The host for the Transformers Trainer and TRL's SFTTrainer."""
