"""The ways in which examples can become a microbatch, one to a file."""
