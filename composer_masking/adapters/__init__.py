"""What is known about each family of models. Importing these does not import transformers."""
