import pytest

pytest.importorskip("flask", reason="the page extra is not installed")

from dakb_mm import Predictor
from dakb_mm.apps.serve.app import create_serve_app


@pytest.fixture(scope="session")
def predictor(closed_form_run):
    return Predictor(closed_form_run)


@pytest.fixture
def app(predictor):
    return create_serve_app(predictor, "127.0.0.1")
