"""Runs image jobs on an existing Dask cluster. The workers read the files, and the cache stays with the caller."""

# mypy: allow-untyped-calls

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

from distributed import Client, Future, KilledWorker, Worker, WorkerPlugin, get_worker

from bundle.errors import UsageError
from bundle.image import ImageEmbedder, parse_embedder
from site_adapter.progress import log

type _Job = Callable[[ImageEmbedder, Sequence[Path]], list[Any]]

_CHUNKS_PER_THREAD = 4  # in flight at once; bounds the results that the cluster holds


class _EmbedderPlugin(WorkerPlugin):
    """Loads the embedder on each worker. Unlike scattered data, a plugin reaches workers that join late or restart."""

    def __init__(self, members: dict[str, bytes]) -> None:
        self.members = members

    def setup(self, worker: Worker) -> None:
        self.embedder = parse_embedder(self.members)  # runs the known-answer test on each machine


def _run_job(plugin_name: str, job: _Job, paths: Sequence[Path]) -> list[Any]:
    plugin = get_worker().plugins[plugin_name]
    assert isinstance(plugin, _EmbedderPlugin)
    return job(plugin.embedder, paths)


@contextmanager
def connect_cluster(
    embedder: ImageEmbedder, scheduler: str
) -> Iterator[Callable[[_Job, Sequence[Sequence[Path]]], Iterator[list[Any]]]]:
    """Yield a function that maps a job over chunks of paths, and yields the results in order."""
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler responds at {scheduler}. Pass an address like tcp://host:8786.") from error
    plugin_name = f"allograph-{uuid4().hex}"

    def map_job(job: _Job, chunks: Sequence[Sequence[Path]]) -> Iterator[list[Any]]:
        submissions = (client.submit(_run_job, plugin_name, job, chunk, pure=False) for chunk in chunks)
        futures: deque[Future[list[Any]]] = deque()
        for _ in chunks:
            thread_count = max(sum(client.nthreads().values()), 1)  # a cluster can grow
            futures.extend(islice(submissions, max(_CHUNKS_PER_THREAD * thread_count - len(futures), 0)))
            yield futures.popleft().result()

    with client:
        try:
            if not client.nthreads():
                log.info("Waiting for the cluster's first worker")
            client.register_plugin(_EmbedderPlugin(embedder.members), name=plugin_name)
            yield map_job
        except ImportError as error:
            raise UsageError(
                f"An import failed on the cluster at {scheduler}. "
                "Install this release of Allograph, with the xray extra, on the scheduler and every worker."
            ) from error
        except (KilledWorker, CancelledError, ConnectionError) as error:
            raise UsageError(
                f"The cluster at {scheduler} failed during the run. Run the command again to resume from the cache."
            ) from error
        finally:
            with suppress(Exception):  # an unreachable cluster needs no cleanup
                client.unregister_worker_plugin(plugin_name)
