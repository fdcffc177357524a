"""Defines the routes of ``dakb label``."""

from typing import Any

import flask
from PIL import Image

from ...images import decode_image
from ...utils.errors import UserError
from ...visualization.panels import encode_jpeg
from ..web.server import create_base_app
from .query_strategy import QueryStrategy
from .session import LabelSession

_MAX_IMAGE_SIDES = {"small": 400, "large": 1600}


def create_label_app(
    session: LabelSession, strategy: QueryStrategy, host: str, train_command: str
) -> flask.Flask:
    """Create the app that serves the labelling page and its JSON requests.

    Args:
        session: The images and their annotations.
        strategy: Selects the images to show.
        host: The host that the server listens on.
        train_command: The command that the page tells the user to run next.

    Returns:
        The WSGI app.
    """
    app = create_base_app(__name__, host)

    def get_class_counts() -> dict[str, Any]:
        return {"classes": list(session.count_classes().items())}

    @app.get("/")
    def render_index() -> str:
        directory_name = session.store.directory.resolve().name
        # A path that is not valid UTF-8 contains surrogates, which a response cannot encode.
        return flask.render_template(
            "label.html",
            directory_name=directory_name.encode(errors="replace").decode(),
            train_command=train_command.encode(errors="replace").decode(),
        )

    @app.get("/images/<key>/<any(small, large):size>")
    def get_image(key: str, size: str) -> flask.Response:
        if key not in session.samples:
            flask.abort(404)
        max_side = _MAX_IMAGE_SIDES[size]
        image = Image.fromarray(decode_image(session.samples[key].path, max_side))
        image.thumbnail((max_side, max_side))
        headers = {"Cache-Control": "private, max-age=300"}
        return flask.Response(encode_jpeg(image), mimetype="image/jpeg", headers=headers)

    @app.get("/images/<key>/neighbours")
    def get_neighbours(key: str) -> list[dict[str, Any]]:
        if key not in session.samples:
            flask.abort(404)
        return strategy.find_neighbours(key)

    @app.get("/progress")
    def get_progress() -> dict[str, Any]:
        return strategy.get_progress()

    @app.post("/query")
    def run_query() -> dict[str, Any]:
        result = strategy.run_query(_get_json_list("shown", str), _get_json_list("skipped", str))
        return result | get_class_counts()

    @app.post("/classes")
    def set_class_names() -> dict[str, Any]:
        session.set_class_names(_get_json_list("names", str))
        return get_class_counts()

    @app.post("/annotations")
    def add_annotations() -> dict[str, Any]:
        keys = _get_json_list("keys", str)
        labels = _get_json_list("labels", str)
        is_random = _get_json_list("is_random", bool)
        if not len(keys) == len(labels) == len(is_random):
            raise UserError("keys, labels and is_random must have the same length")
        annotations = list(zip(keys, labels, is_random, strict=True))
        is_confirmed = flask.request.get_json().get("is_confirmed") is True
        undo_token = session.add_annotations(annotations, is_confirmed)
        return {"undo_token": undo_token, **get_class_counts()}

    @app.post("/undo/<token>")
    def undo_annotations(token: str) -> dict[str, Any]:
        session.undo_annotations(token)
        return get_class_counts()

    return app


def _get_json_list(name: str, item_type: type) -> list[Any]:
    body = flask.request.get_json()
    values = body.get(name) if isinstance(body, dict) else None
    if not isinstance(values, list) or not all(isinstance(value, item_type) for value in values):
        raise UserError(f"{name} must be a list of {item_type.__name__}")
    return values
