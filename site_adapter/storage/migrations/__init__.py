"""Migrations from the stored formats of earlier releases. No other module knows those formats."""
