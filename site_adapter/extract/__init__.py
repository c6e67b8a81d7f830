"""Reads a hospital's own files into the standard tables. No later step knows the source."""
