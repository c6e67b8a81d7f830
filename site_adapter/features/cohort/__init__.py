"""The cohort: which stays become nodes, their prediction times, and their outcome labels."""
