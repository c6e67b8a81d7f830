"""Checks that need the whole extract or the bundle's statistics, and the report of all findings."""
