"""The sources of training pairs."""
