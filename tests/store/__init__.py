"""`Store`."""
