"""Tests ``dakb label`` through the requests that its page makes."""

import json
import re
import sys
import threading
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY_VIT, read_files, run_dakb, write_image, write_images

from dakb_mm import PhotoClassifier
from dakb_mm.apis.predictor import Predictor
from dakb_mm.apps.label.session import LabelSession
from dakb_mm.apps.web.server import open_listener
from dakb_mm.checkpoints import read_checkpoint
from dakb_mm.datasets.custom.annotation_store import AnnotationStore
from dakb_mm.datasets.custom.own_images import read_image_table
from dakb_mm.features import FeatureExtractor
from dakb_mm.fit.selective_prediction import AcceptanceRule

FLAGS = ["--image-size", "32", "--cfg-options"]
FLAGS += [f"{key}={value}" for key, value in TINY_VIT.items()]


def post_query(labeller, shown=(), skipped=()):
    response = labeller.client.post("/query", json={"shown": list(shown), "skipped": list(skipped)})
    assert response.status_code == 200, response.json
    return response.json


def get_cards(labeller, queue="unlabelled"):
    return [card for group in post_query(labeller)["queues"][queue] for card in group]


def get_true_label(card):
    return Path(card["name"]).name.partition("_")[0]


def build_annotations(cards, label=None, is_confirmed=False):
    return {
        "keys": [card["key"] for card in cards],
        "labels": [get_true_label(card) if label is None else label for card in cards],
        "is_random": [card["is_random"] for card in cards],
        "is_confirmed": is_confirmed,
    }


def post_annotations(labeller, *args, **kwargs):
    return labeller.client.post("/annotations", json=build_annotations(*args, **kwargs))


def read_labels(root):
    return {record.path: record.label for record in AnnotationStore(root).read() if record.path}


def test_training_reuses_the_labels_and_the_feature_cache(pool, open_labeller, tmp_path):
    before = read_files(pool)
    labeller = open_labeller(pool)
    first = get_cards(labeller)
    post_annotations(labeller, first)
    assert post_query(labeller)["accuracy"] is None  # All of them were actively sampled.
    second = get_cards(labeller)
    assert all(card["predictions"][0][0] == get_true_label(card) for card in second)
    assert [sum(card["is_random"] for card in cards) for cards in (first, second)] == [0, 5]
    post_annotations(labeller, second)
    assert post_query(labeller)["accuracy"][0] == 1
    assert before.items() <= read_files(pool).items()

    cache = read_files(tmp_path / "run")
    data = "--data-root", pool, "--work-dir", tmp_path / "run"
    assert run_dakb("train", "dakb_dinov2_own", *data, *FLAGS) == 0
    assert read_files(tmp_path / "run/descriptor_cache") == cache
    is_random = read_checkpoint(tmp_path / "run").record.evaluation.cross_validation[
        "is_randomly_sampled"
    ]
    assert (len(is_random), int(is_random.sum())) == (48, 5)


def test_confirmed_label_is_not_a_label_error_candidate(tmp_path, open_labeller):
    root = write_images(tmp_path / "photos", {"": 8})
    (root / "gull/0.png").rename(root / "wren/odd.png")
    labeller = open_labeller(root)
    (candidate,) = get_cards(labeller, "label_errors")
    assert (candidate["label"], candidate["predictions"][0][0]) == ("wren", "gull")
    neighbours = labeller.client.get(f"/images/{candidate['key']}/neighbours").json
    assert [card["label"] for card in neighbours] == ["gull"] * 6
    post_annotations(labeller, [candidate], "wren", is_confirmed=True)
    assert (
        get_cards(labeller, "label_errors") == get_cards(open_labeller(root), "label_errors") == []
    )
    estimator = PhotoClassifier("dakb_dinov2_own", TINY_VIT, image_size=32).fit(root)
    assert estimator.label_suspects_ == []


def test_unseen_class_appears_in_the_ood_queue(tmp_path, open_labeller):
    root = write_images(tmp_path / "photos", {"": 12}, ("finch", "gull"))
    for index in range(6):
        write_image(root / f"unsorted/wren_{index}.png", 2)
    assert list(map(get_true_label, get_cards(open_labeller(root), "ood"))) == ["wren"] * 6


def test_accepted_count_matches_the_trained_model(pool, open_labeller, monkeypatch):
    labeller = open_labeller(pool)
    post_annotations(labeller, get_cards(labeller))
    estimator = PhotoClassifier("dakb_dinov2_own", TINY_VIT, image_size=32).fit(pool)
    estimator.save(pool.parent / "model")
    unlabelled_paths = [row.path for row in read_image_table(pool).unlabelled]
    predictions = Predictor(pool.parent / "model", precision="full").predict(unlabelled_paths)
    # The effective sample size of these noise images is too small to fit a threshold.
    rule = AcceptanceRule(
        0.9, float(np.median([row.margin for row in predictions])), 0.5, 0.9, 22, 22
    )
    monkeypatch.setattr("dakb_mm.apps.label.query_strategy.fit_acceptance_rule", lambda *_: rule)
    expected = sum(rule.accepts(row.margin, row.unfamiliar) for row in predictions)
    assert 0 < expected == post_query(labeller)["accepted_count"]


def test_zero_shot_predictions_cover_classes_without_samples(pool, open_labeller, monkeypatch):
    def predict_zero_shot(_, paths, names):
        return np.array(
            [[float(Path(path).name.startswith(name)) for name in names] for path in paths]
        )

    monkeypatch.setattr(PhotoClassifier, "guess", predict_zero_shot)
    labeller = open_labeller(pool)
    labeller.strategy._extractor.model.head.reads_names = True
    labeller.client.post("/classes", json={"names": ["finch", " gull", "wren", "Wren"]})
    cards = get_cards(labeller)
    assert all(card["predictions"][0][0] == get_true_label(card) for card in cards)
    labeller.strategy._unfitted_estimator.use_names = False
    post_annotations(labeller, [card for card in cards if get_true_label(card) != "wren"])
    assert all(card["predictions"][0][0] == get_true_label(card) for card in get_cards(labeller))
    assert LabelSession(pool).count_classes().keys() == {"finch", "gull", "wren"}


def test_labelling_works_during_feature_extraction(pool, open_labeller, monkeypatch):
    release = threading.Event()
    extract = FeatureExtractor.extract_embeddings
    monkeypatch.setattr(
        FeatureExtractor, "extract_embeddings", lambda *args: release.wait(30) and extract(*args)
    )
    labeller = open_labeller(pool, wait=False)
    key = next(iter(labeller.session.samples))
    assert labeller.client.get(f"/images/{key}/small").mimetype == "image/jpeg"
    assert post_annotations(labeller, [{"key": key, "is_random": True}], "gull").status_code == 200
    assert labeller.client.get("/progress").json["processed"] == 0
    release.set()
    assert len(get_cards(labeller)) == 24


def test_undo_keeps_later_annotations_from_other_clients(pool, open_labeller):
    labeller = open_labeller(pool)
    other_labeller = open_labeller(pool, wait=False)
    first, second, third = get_cards(labeller)[:3]
    token = post_annotations(labeller, [first, second], "auk").json["undo_token"]
    post_annotations(other_labeller, [third], "tern")
    post_annotations(labeller, [second], "skua")
    labeller.client.post(f"/undo/{token}")
    assert read_labels(pool) == {second["name"]: "skua", third["name"]: "tern"}


def test_undoing_every_label_resets_the_fit(pool, open_labeller):
    labeller = open_labeller(pool)
    token = post_annotations(labeller, get_cards(labeller)).json["undo_token"]
    assert get_cards(labeller)[0]["predictions"]
    labeller.client.post(f"/undo/{token}")
    assert not get_cards(labeller)[0]["predictions"]


def test_damaged_and_moved_images_are_reported_and_skipped(pool, open_labeller):
    (pool / "broken.jpg").write_bytes(b"no image")
    labeller = open_labeller(pool)
    card = get_cards(labeller)[0]
    (pool / card["name"]).rename(pool / "moved.png")
    assert post_annotations(labeller, [card], "auk").status_code == 200
    assert [line.rpartition(": ")[2] for line in post_query(labeller)["read_errors"]] == [
        "damaged or not an image",
        "missing",
    ]
    (row,) = LabelSession(pool).get_labelled_samples().values()
    assert (Path(row.path).name, row.label) == ("moved.png", "auk")


def test_validation_and_test_images_are_excluded(image_root):
    assert {row.split for row in LabelSession(image_root).samples.values()} == {"train"}


def test_class_spelling_is_kept_and_invalid_requests_change_nothing(pool, open_labeller):
    labeller = open_labeller(pool)
    first, second = get_cards(labeller)[:2]
    post_annotations(labeller, [first], "Gull")
    post_annotations(labeller, [second], " gull. ")
    invalid_bodies = [build_annotations([first], label) for label in ("", "a\x1b", "x" * 201)]
    for body in (
        *invalid_bodies,
        build_annotations([first, {**second, "key": "0"}], "auk"),
        {"keys": 1},
        [],
    ):
        assert labeller.client.post("/annotations", json=body).status_code == 400
    assert list(read_labels(pool).values()) == ["Gull", "Gull"]


def test_only_dataset_images_and_static_files_are_served(pool, open_labeller):
    client = open_labeller(pool, wait=False).client
    for path in (
        "/images/gull_0.png/large",
        "/images/../dakb_labels.csv",
        "/static/../app.py",
        "/shared/../server.py",
    ):
        assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example:8765"},
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_cross_site_requests_are_rejected(pool, open_labeller, headers):
    client = open_labeller(pool, wait=False).client
    assert client.post("/classes", json={"names": ["a"]}, headers=headers).status_code == 403
    assert client.get("/progress", headers=headers).status_code == 403
    assert not AnnotationStore(pool).path.exists()


def test_user_errors_exit_with_a_message(tmp_path, capsys, monkeypatch):
    assert run_dakb("label", tmp_path, "--port", 0) == 1
    assert "no images to label" in capsys.readouterr().err
    with open_listener("127.0.0.1", 0) as listener:
        assert run_dakb("label", tmp_path, "--port", listener.getsockname()[1]) == 1
    assert "another --port" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "waitress", None)
    assert run_dakb("serve", tmp_path) == 1
    assert "needs the page extra" in capsys.readouterr().err


def test_command_listens_on_loopback_and_saves_before_exit(
    pool, tmp_path, monkeypatch, capsys, start_server
):
    def post_json(url, body):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        headers = {"Content-Type": "application/json"}
        with opener.open(
            urllib.request.Request(url, json.dumps(body).encode(), headers)
        ) as response:
            return json.load(response)

    def label_one_batch(app, listener):
        """Replace ``server.run``, so that the assertions run before the command's cleanup."""
        url = start_server(app, listener)
        assert listener.getsockname()[0] == "127.0.0.1"
        assert f"Open {url}/ " in capsys.readouterr().out
        (cards,) = post_json(f"{url}/query", {"shown": [], "skipped": []})["queues"]["unlabelled"]
        post_json(f"{url}/annotations", build_annotations(cards))
        assert read_labels(pool) == {card["name"]: get_true_label(card) for card in cards}
        assert any((tmp_path / "work_dirs/pool/descriptor_cache").iterdir())

    def create_server(app, listener):
        # The command closes its listener on return, so the test's server needs a duplicate.
        return SimpleNamespace(run=lambda: label_one_batch(app, listener.dup()))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dakb_mm.apps.web.server.create_server", create_server)
    options = ["--port", 0, "--no-browser", "--config", "dakb_dinov2_own"]
    assert run_dakb("label", "pool", *options, *FLAGS) == 0
    assert len(read_labels(pool)) == 24


def test_static_files_of_the_page_are_served(pool, open_labeller):
    client = open_labeller(pool, wait=False).client
    urls = re.findall(r'(?:src|href)="(/.*?)"', client.get("/").text)
    urls += ["/static/class_picker.js", "/shared/shared.js"]
    assert [client.get(url).status_code for url in urls] == [200] * 5
