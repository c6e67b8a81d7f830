"""Thread pools, and limits on the threads of numerical libraries."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread

from threadpoolctl import threadpool_limits

from site_adapter.progress import track_progress

_MAX_THREADS = 16  # each holds one item's working memory
_MIN_NODES_FOR_LIBRARY_THREADS = 150_000  # below this, their overhead exceeds their gain


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def prefetch_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map `function` over `items` in order on a thread pool, buffering one item for each thread.

    >>> list(prefetch_map(abs, [-1, 2, -3]))
    [1, 2, 3]
    """
    thread_count = min(get_cpu_count(), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=thread_count)


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Sequence[Item], label: str) -> list[Result]:
    """Map `function` over `items` on a thread pool with single-threaded BLAS, logging progress under `label`."""
    if len(items) <= 1:
        return list(map(function, items))
    executor = ThreadPoolExecutor(min(get_cpu_count(), _MAX_THREADS))
    try:
        with threadpool_limits(1, "blas"):
            futures = [executor.submit(function, item) for item in items]
            return [future.result() for future in track_progress(futures, label)]
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def run_in_background[Result](function: Callable[[], Result]) -> Iterator[Future[Result]]:
    """Run `function` on a daemon thread, so that an error or Ctrl-C in the block does not wait for it.

    >>> with run_in_background(lambda: 1 + 1) as future:
    ...     future.result()
    2
    """
    future: Future[Result] = Future()

    def set_result() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # The limit is process-wide, so two threads that each set and restored it could restore the wrong value.
    with threadpool_limits(1, "blas"):
        Thread(target=set_result, daemon=True).start()
        yield future


@contextmanager
def limit_library_threads(node_count: int) -> Iterator[None]:
    """Limit the numerical libraries that are already imported to one thread, unless `node_count` is large.

    Their threads busy-wait, which makes many short steps ten times slower on a loaded machine.
    """
    if node_count >= _MIN_NODES_FOR_LIBRARY_THREADS:
        yield
        return
    torch = sys.modules.get("torch")
    previous_count = torch.get_num_threads() if torch else 1
    with threadpool_limits(1):
        if torch:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if torch:
                torch.set_num_threads(previous_count)
