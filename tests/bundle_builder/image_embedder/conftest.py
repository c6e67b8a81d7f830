import pytest
from safetensors.torch import load_file

from bundle_builder.image_embedder.building import build_embedder
from bundle_builder.image_embedder.densenet import download_default_weights
from tests.site_adapter.images.samples import REAL_IMAGES


@pytest.fixture(scope="session")
def pretrained():
    return build_embedder(None)


@pytest.fixture(scope="session")
def state():
    """The pretrained weights, with torchvision's keys."""
    return load_file(download_default_weights())


@pytest.fixture(scope="session")
def real_images():
    if not REAL_IMAGES.is_dir():
        pytest.skip("The public chest X-rays are not in ../shared/data.")
    return sorted(REAL_IMAGES.glob("*.png"))[::30]
