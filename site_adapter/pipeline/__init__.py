"""The pipeline from a site's sources to checked nodes, which batch, daily and served scoring share."""
