"""Children that come from a template."""
