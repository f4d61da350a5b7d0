"""From a device batch to a step's microbatches and counts, without a Trainer or a model."""
