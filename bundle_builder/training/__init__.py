"""Trains a model on home's extract, and writes the run directory."""
