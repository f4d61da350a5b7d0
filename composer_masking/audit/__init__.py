"""`check` and `inspect`. Measuring is kept apart from rendering."""
