"""What is known about each model type. Importing these does not import Transformers."""
