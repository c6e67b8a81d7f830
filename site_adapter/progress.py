"""Logs the progress of long operations to the `allograph` logger, never with patient values."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence

from site_adapter.text.formatting import escape_control_characters

log = logging.getLogger("allograph")
_LOG_INTERVAL_SECONDS = 5


class _FallbackHandler(logging.Handler):
    """Prints progress and warnings to standard error, unless the caller has configured logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not (log.propagate and logging.getLogger().handlers):
            print(
                "Warning: " * (record.levelno >= logging.WARNING) + escape_control_characters(record.getMessage()),
                file=sys.stderr,
            )


log.addHandler(_FallbackHandler())
log.setLevel(log.level or logging.INFO)


def track_progress[Item](items: Sequence[Item], label: str) -> Iterator[Item]:
    """Yield `items`, logging the percentage completed every few seconds."""
    last_logged = time.monotonic()
    for index, item in enumerate(items):
        if time.monotonic() - last_logged > _LOG_INTERVAL_SECONDS:
            log.info("%s: %d%%", label, 100 * index // len(items))
            last_logged = time.monotonic()
        yield item
