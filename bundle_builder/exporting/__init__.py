"""Audits a run, and signs it into a bundle."""
