import pytest

from bundle_builder.image_embedder.building import build_embedder
from tests.tiny_embedder import write_tiny_onnx


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return build_embedder(write_tiny_onnx(tmp_path_factory.mktemp("embedder") / "tiny.onnx"))
