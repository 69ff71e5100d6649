"""Pickling whatever is more than plain containers, for every transport."""
