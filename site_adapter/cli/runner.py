"""Creates a Typer application, and runs its commands so that an error becomes a message and an exit status."""

import atexit
import functools
import gc
import io
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from bundle.errors import AllographError
from bundle.release import get_release_version
from site_adapter.progress import log
from site_adapter.text.formatting import escape_control_characters

Scheduler = Annotated[str | None, typer.Option(help="Embed images on this Dask cluster.", metavar="ADDRESS")]

_DEBUG_VARIABLE = "ALLOGRAPH_DEBUG"
_GC_THRESHOLD = 400_000  # above the number of objects that a command's imports allocate, none of which is garbage


def create_app(description: str) -> typer.Typer:
    app = typer.Typer(
        help=f"{description} Research software, not a cleared medical device.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    version_flag = typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")

    @app.callback()
    def parse_global_options(version: Annotated[bool, version_flag] = False) -> None:
        pass

    return app


def _print_version(context: typer.Context, is_requested: bool) -> None:
    if is_requested:
        print(f"{context.info_name} {get_release_version()}")
        raise typer.Exit


@contextmanager
def _configure_process() -> Iterator[None]:
    """Configure the output streams, logging and garbage collection for one command, before its imports."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a console's encoding may lack characters of a site's names
            stream.reconfigure(errors="replace")
    # pydantic would scan every installed package for plugins, and pass the validated data to any that it finds.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # This skips the interpreter's final collection, since the operating system frees the memory anyway.
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
    previous_threshold = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)  # arrays and tables are in no cycle, so reference counting still frees them
    log.propagate = False  # a library may have configured the root logger
    try:
        yield
    finally:
        log.propagate = True
        gc.set_threshold(*previous_threshold)


def handle_errors[**Parameters](command: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Wrap `command` so that an exception prints one message, without a traceback, and sets the exit status."""

    @functools.wraps(command)
    def run_command(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        try:
            with _configure_process():
                command(*args, **kwargs)
        except typer.Exit, typer.Abort, BrokenPipeError:
            raise
        except Exception as error:
            if os.environ.get(_DEBUG_VARIABLE):
                traceback.print_exception(error)
            print(f"Error: {escape_control_characters(_format_error(error))}", file=sys.stderr)
            status = error.exit_status if isinstance(error, AllographError) else AllographError.exit_status
            raise typer.Exit(status) from error

    return run_command


def _format_error(error: Exception) -> str:
    """Return the message for `error`. A library's message is omitted, since it may quote patient data.

    >>> _format_error(KeyError("patient 17"))
    'Unexpected KeyError. To print the traceback, which may contain patient data, set ALLOGRAPH_DEBUG=1.'
    """
    match error:
        case AllographError():
            return str(error)
        case PermissionError() if error.filename:
            return (
                f"{error.filename} cannot be used: permission denied. Check this account's permissions and, on "
                "Windows, close the file in any program that has it open."
            )
        case OSError():
            return f"{error.filename or 'File I/O failed'}: {error.strerror or 'check the free disk space.'}"
        case MemoryError():
            return "Out of memory. Use a machine with more memory, or a smaller extract."
    hint = f"To print the traceback, which may contain patient data, set {_DEBUG_VARIABLE}=1."
    return f"Unexpected {type(error).__name__}. {hint}"
