"""Text parsing, normalization, formatting and escaping."""
