"""The `moecl-nb` command."""

from moecl_nb.cli.commands import app, main

__all__ = ["app", "main"]
