"""Validates, explains and monitors a model's risks at a site."""
