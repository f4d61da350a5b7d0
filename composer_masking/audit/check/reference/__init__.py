"""The right answer for a step, as a second opinion.

It shares the mask rule with the trainer, and no inference and no other arithmetic. Where the
trainer reads a graph or a table, this runs the model and compares what comes out.
"""
