"""Matches a site's code groups to home's, without labels."""
