"""Measures accuracy at a new site, on public data. See README.md."""
