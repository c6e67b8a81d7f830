"""A workspace's files: the pinned bundle, the fit, the score store, the neighbour index and the snapshot."""
