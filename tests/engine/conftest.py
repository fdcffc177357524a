import pytest
from helpers import build_tiny_config

from dakb_mm.apis import train


@pytest.fixture(scope="session")
def finished_run(image_root, tmp_path_factory):
    """The work dir of ``build_tiny_config``, after both stages. Tests must not change it."""
    work_dir = tmp_path_factory.mktemp("finished")
    train(build_tiny_config(image_root, work_dir))
    return work_dir
