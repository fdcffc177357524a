"""Defines the routes of ``dakb serve``."""

import base64
import threading
from typing import Any

import flask

from ...apis.explain import explain
from ...apis.predictor import Predictor
from ...visualization.panels import draw_explanation, encode_jpeg
from ..web.server import MAX_REQUEST_BYTES, create_base_app


def create_serve_app(predictor: Predictor, host: str) -> flask.Flask:
    """Create the app that serves the upload page and ``POST /predict``.

    Args:
        predictor: The model. A lock serialises the requests that use it.
        host: The host that the server listens on.

    Returns:
        The WSGI app.
    """
    app = create_base_app(__name__, host)
    predictor_lock = threading.Lock()

    @app.get("/")
    def render_index() -> str:
        return flask.render_template(
            "serve.html",
            max_bytes=MAX_REQUEST_BYTES,
            classes=predictor.classes,
            caveats=predictor.warnings,
        )

    @app.post("/predict")
    def predict_image() -> dict[str, Any]:
        image = _read_uploaded_image(flask.request)
        query = flask.request.args
        with predictor_lock:
            top_k = predictor.resolve_top_k(query.get("top_k", type=int), default=3)
            (prediction,) = predictor.predict([image], top_k)
            top = [{"class": name, "probability": value} for name, value in prediction.top.items()]
            response: dict[str, Any] = {"top": top, "unfamiliar": prediction.unfamiliar}
            if query.get("explain") == "1":
                encoded = base64.b64encode(encode_jpeg(draw_explanation(explain(predictor, image))))
                response["explanation"] = f"data:image/jpeg;base64,{encoded.decode()}"
        return response

    return app


def _read_uploaded_image(request: flask.Request) -> bytes:
    if request.mimetype != "multipart/form-data":
        return request.get_data()
    files = [file for _, file in request.files.items(multi=True)]
    if len(files) != 1:
        flask.abort(400, f"send one image in each request, not {len(files)}")
    return files[0].read()
