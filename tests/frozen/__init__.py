"""`freeze`."""
