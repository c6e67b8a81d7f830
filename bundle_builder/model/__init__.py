"""The components of the risk model, and how each is fitted."""
