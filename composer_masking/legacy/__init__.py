"""Classes that the YAML keys have superseded. They keep working, and gain no features."""
