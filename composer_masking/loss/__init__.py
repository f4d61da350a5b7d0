"""From what a model returns for one microbatch to that microbatch's part of the batch's loss."""
