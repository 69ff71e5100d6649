"""`tensorhop.distributed`."""
