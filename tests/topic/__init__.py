"""`Topic`."""
