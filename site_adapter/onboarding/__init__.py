"""What `init` writes, to take a site from a bundle to a passing check."""
