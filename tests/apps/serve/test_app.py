"""Tests the routes of ``dakb serve``."""

import io
import re

from helpers import HOSTILE_CLASSES, write_image


def test_raw_body_and_form_upload_match_the_predictor(app, predictor, tmp_path):
    image = write_image(tmp_path / "new.png", 2).read_bytes()
    (expected,) = predictor.predict([image], 2)
    curl_request = {"data": image, "content_type": "application/x-www-form-urlencoded"}
    form_request = {"data": {"photo": (io.BytesIO(image), "new.png")}}
    for kwargs in (curl_request, form_request):
        actual = app.test_client().post("/predict?top_k=2", **kwargs).json
        assert {entry["class"]: entry["probability"] for entry in actual["top"]} == expected.top
        assert actual["unfamiliar"] is expected.unfamiliar
    assert expected.label == HOSTILE_CLASSES[2]


def test_empty_body_and_file_path_are_rejected(app, tmp_path):
    for body in (b"", str(write_image(tmp_path / "new.png")).encode()):
        response = app.test_client().post("/predict", data=body)
        assert (response.status_code, response.json) == (400, {"error": "damaged or not an image"})


def test_static_files_of_the_page_are_served(app):
    client = app.test_client()
    urls = re.findall(r'(?:src|href)="(/.*?)"', client.get("/").text)
    assert [client.get(url).status_code for url in [*urls, "/shared/shared.js"]] == [200] * 4
