"""The site-adapter command line, and the terminal output and error handling that bundle-builder shares."""
