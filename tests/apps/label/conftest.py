from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from helpers import CLASSES, TINY_VIT, write_image

pytest.importorskip("flask", reason="the page extra is not installed")

from dakb_mm import PhotoClassifier
from dakb_mm.apps.label.app import create_label_app
from dakb_mm.apps.label.query_strategy import QueryStrategy
from dakb_mm.apps.label.session import LabelSession


@pytest.fixture
def pool(tmp_path):
    """Sixty unlabelled images, whose file names start with their true class."""
    for tint, name in enumerate(CLASSES):
        for index in range(20):
            write_image(tmp_path / "pool" / f"{name}_{index}.png", tint)
    return tmp_path / "pool"


@pytest.fixture
def open_labeller(tmp_path):
    """Return a function that builds ``dakb label``'s objects, with a tiny network and no socket."""

    def build(root, wait=True):
        session = LabelSession(root)
        estimator = PhotoClassifier(
            "dakb_dinov2_own", TINY_VIT, image_size=32, work_dir=tmp_path / "run"
        )
        strategy = stack.enter_context(closing(QueryStrategy(session, estimator, 0.9)))
        while wait and strategy.pending_keys:
            strategy.find_neighbours(next(iter(session.samples)))  # Waits for one chunk.
            assert not strategy.get_progress()["error"]
        app = create_label_app(session, strategy, "127.0.0.1", "dakb train")
        return SimpleNamespace(
            session=session, strategy=strategy, app=app, client=app.test_client()
        )

    with ExitStack() as stack:
        yield build
