"""The `demo` command, and its synthetic hospitals."""
