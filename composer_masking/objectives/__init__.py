"""One objective to a file: its maths as plain functions, and its part in a step."""
