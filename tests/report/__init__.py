"""`tensorhop run --report`."""
