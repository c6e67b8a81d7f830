"""Fits a site's parameters around the frozen model, and computes risks with them."""
