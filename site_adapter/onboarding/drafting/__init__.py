"""Drafts site.yaml from a directory of raw exports. A guess takes effect only after a person confirms it."""
