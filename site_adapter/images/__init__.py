"""Reads, decodes and embeds chest X-rays, with the bundle's embedder."""
