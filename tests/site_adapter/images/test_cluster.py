import os
import signal
import socket

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster
from pydicom import uid

from bundle.errors import UsageError
from site_adapter.images.embedding import EmbeddingCache, embed_images
from tests.site_adapter.images.samples import generate_pattern, quantize_pixels, write_dicom, write_pngs


def test_a_cluster_that_loses_a_worker_gives_the_same_embeddings_and_cache(tmp_path, embedder, monkeypatch):
    compressed = write_dicom(tmp_path / "ls", quantize_pixels(generate_pattern(), 12), syntax=uid.JPEGLSLossless)
    paths = [*write_pngs(tmp_path, 120), compressed, tmp_path / "missing"]
    local = embed_images(paths, embedder, tmp_path / "local")
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        pids_to_kill, write_vectors = [min(client.run(os.getpid).values())], EmbeddingCache.write_vectors

        def write_and_kill_worker(cache, vectors):
            write_vectors(cache, vectors)
            if pids_to_kill:
                os.kill(pids_to_kill.pop(), signal.SIGKILL)

        monkeypatch.setattr(EmbeddingCache, "write_vectors", write_and_kill_worker)
        distributed = embed_images(paths, embedder, tmp_path / "distributed", cluster.scheduler_address)
        assert not [name for name in cluster.scheduler.worker_plugins if name.startswith("allograph")]
    assert (pids_to_kill, distributed.faults, distributed.computed_count) == ([], [None] * 121 + ["file missing"], 121)
    np.testing.assert_array_equal(distributed.vectors, local.vectors)
    assert embed_images(paths, embedder, tmp_path / "distributed").computed_count == 0


def test_an_address_with_no_scheduler_is_a_usage_error(tmp_path, embedder):
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="No Dask scheduler"):
            embed_images([], embedder, tmp_path, f"tcp://127.0.0.1:{unused.getsockname()[1]}")
