"""Runs `bundle-builder` as `python -m bundle_builder`, for systems where the script is not on the path or blocked."""

from bundle_builder.cli import app

if __name__ == "__main__":
    app()
