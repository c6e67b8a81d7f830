"""Renders results as single-file HTML pages that work offline and in print."""
