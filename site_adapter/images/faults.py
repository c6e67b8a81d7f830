"""The reasons to set an image aside, and the file access that reports them.

The reasons are fixed strings, so they can be displayed and counted without identifying a patient.
"""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from bundle.limits import LIMITS

MISSING = "file missing"
UNREADABLE = "unreadable image"
UNSUPPORTED = "unsupported image encoding"
TOO_LARGE = "image too large"
BLANK = "blank image"
LATERAL = "lateral film"
NOT_CHEST = "not a chest film"
UNPROCESSED = "unprocessed film"
OTHER_VIEWS = (LATERAL, NOT_CHEST, UNPROCESSED)
"""The faults of valid files that any archive contains besides frontal chest images."""

_MAX_BYTES_PER_PIXEL = 4


class ImageError(Exception):
    """One image is unusable. The message is one of the reasons above."""


@contextmanager
def convert_errors() -> Iterator[None]:
    """Convert the block's exceptions to ImageError, since the libraries' messages quote names and header values."""
    try:
        yield
    except ImageError, MemoryError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise ImageError(MISSING) from error
    except Exception as error:  # the decoders have no narrower common base class
        raise ImageError(UNREADABLE) from error


@contextmanager
def open_image_file(path: Path) -> Iterator[BufferedReader]:
    """Open a regular file of bounded size, and convert the block's exceptions to ImageError."""
    with convert_errors():
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe would block indefinitely
            raise ImageError(UNREADABLE)
        if status.st_size > _MAX_BYTES_PER_PIXEL * LIMITS.image_pixels:
            raise ImageError(TOO_LARGE)
        with path.open("rb") as file:
            yield file
