"""`python -m site_adapter` is `site-adapter`, for where that program is not on the path or may not run."""

from site_adapter.cli.app import app

if __name__ == "__main__":
    app()
