"""Decodes a text file in blocks of whole lines, within the size limits."""

import codecs
import io
from collections.abc import Generator
from functools import partial
from pathlib import Path

from bundle.limits import LIMITS, MB
from site_adapter.sources.relations import SourceError, open_decompressed

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_SAMPLE_BYTES = 4 * MB


def detect_encoding(path: Path) -> str | None:
    """Return the encoding of a file, or None if its start is plain ASCII, which is valid in all the common ones."""
    with open_decompressed(path) as raw:
        sample = raw.read(_SAMPLE_BYTES)
    if sample.isascii() and b"\0" not in sample:  # UTF-16 pads ASCII with zero bytes
        return None
    import chardet

    detected = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    return None if detected in (None, "ascii") else codecs.lookup(str(detected)).name.removesuffix("-sig")


def read_text_blocks(path: Path, encoding: str) -> Generator[str]:
    """Yield blocks with every line end converted to a line feed. Only the last block may end without one."""
    max_length, size = LIMITS.line_characters, 0
    with open_decompressed(path) as raw:
        text = io.TextIOWrapper(raw, encoding)
        while block := text.read(max_length):
            line_end = text.readline(max_length + 1)
            if len(block) - block.rfind("\n") - 1 + len(line_end) > max_length:
                problem = f"A line is longer than the limit of {max_length:,} characters."
                raise SourceError("file-too-large", problem, [_find_first_long_line(path, encoding)])
            size += len(block)
            if size > LIMITS.text_file_bytes:
                raise SourceError("file-too-large", f"It is past the limit of {LIMITS.text_file_bytes:,} bytes.")
            if "\0" in block:
                raise SourceError("file-unreadable", "The file is not text.")
            yield (block + line_end).removeprefix("\ufeff")


def _find_first_long_line(path: Path, encoding: str) -> int:
    with open_decompressed(path) as raw:
        lines = iter(partial(io.TextIOWrapper(raw, encoding).readline, LIMITS.line_characters + 1), "")
        return next(number for number, line in enumerate(lines, 1) if len(line) > LIMITS.line_characters)
