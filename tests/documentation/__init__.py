"""The README, the pages under docs/ and the examples."""
