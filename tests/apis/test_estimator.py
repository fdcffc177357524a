import io
import logging
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLASSES, REPOSITORY, TINY_DEFAULT, run_dakb, write_image, write_images
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from dakb_mm import PhotoClassifier, Predictor
from dakb_mm.apis import estimator, load_config
from dakb_mm.features import Views
from dakb_mm.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("encoded_class_names")


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data():
    paths = sorted(map(str, write_images(Path("photos"), {"": 8}).glob("*/*")))
    return paths, [Path(path).parent.name for path in paths]


@pytest.fixture
def loaded_rows(monkeypatch):
    """A list with one entry for each image that is loaded for the network."""
    rows = []
    load_pixels = Views.load_pixels

    def record_row(views, row):
        rows.append(row)
        return load_pixels(views, row)

    monkeypatch.setattr(Views, "load_pixels", record_row)
    return rows


def build_estimator(**kwargs):
    return PhotoClassifier(options=TINY_DEFAULT, image_size=32, **kwargs)


def test_fit_reports_metrics_and_has_no_side_effects(data, capfd, monkeypatch):
    paths, labels = data
    labels[0] = "wren"
    monkeypatch.setattr(sys, "argv", ["notebook", "--cfg-options", "nothing=1"])
    rng_state = torch.get_rng_state()
    disabled_level = logging.root.manager.disable
    model = build_estimator().fit(paths, labels)
    assert capfd.readouterr().out == ""
    assert logging.root.manager.disable == disabled_level
    assert torch.equal(rng_state, torch.get_rng_state())
    assert list(Path().iterdir()) == [Path("photos")]
    assert is_classifier(model)
    assert model.classes_.tolist() == list(CLASSES)
    assert model.score(paths[1:], labels[1:]) == 1
    assert model.expected_accuracy_.low < 23 / 24 <= model.expected_accuracy_.high
    assert model.class_figures_["wren"].photos == 9
    assert model.label_suspects_[0][:4] == (0, paths[0], "wren", "finch")
    np.testing.assert_allclose(model.predict_proba(paths).sum(1), 1)
    np.testing.assert_allclose(np.linalg.norm(model.transform(paths), axis=1), 1, rtol=1e-5)


def test_each_image_is_embedded_once(data, loaded_rows):
    paths, labels = data
    model = build_estimator(work_dir="run")
    assert cross_val_score(model, paths, labels, cv=3).min() == 1
    model.fit(paths, labels[::-1]).predict(paths)
    assert len(loaded_rows) == 24
    build_estimator(work_dir="run").fit([*paths, write_image(Path("new.png"))], [*labels, "auk"])
    assert len(loaded_rows) == 25
    write_image(Path(paths[0]), tint=2)
    model.transform(paths)
    assert len(loaded_rows) == 26


def test_cached_embeddings_stay_valid_with_a_fitted_reduction(data):
    paths, labels = data
    options = {**TINY_DEFAULT, "model.branches.dinov2.head.fit_reduction": True}
    model = PhotoClassifier(options=options, image_size=32)
    model.transform(paths[:9])
    cached = model.fit(paths, labels).transform(paths)
    model.extractor.clear_cache()
    assert np.allclose(model.transform(paths), cached, atol=1e-5)


def test_corrupted_cache_rows_are_recomputed(data, loaded_rows):
    model = build_estimator(work_dir="run").fit(*data)
    expected = model.predict_proba(data[0])
    for path in Path("run").rglob("*.rows"):
        content = path.read_bytes()
        path.write_bytes(content[:2000] + bytes(500) + content[2500:])
    np.testing.assert_allclose(model.fit(*data).predict_proba(data[0]), expected, atol=1e-4)
    assert 24 < len(loaded_rows) < 28


def read_array(paths):
    return np.stack([Image.open(path) for path in paths])


@pytest.mark.parametrize(
    "convert",
    [
        lambda paths: [Path(path).read_bytes() for path in paths],
        lambda paths: [io.BytesIO(Path(path).read_bytes()) for path in paths],
        lambda paths: [Image.open(path).copy() for path in paths],
        read_array,
        lambda paths: torch.from_numpy(read_array(paths)).permute(0, 3, 1, 2),
        lambda paths: pd.Series(paths, index=range(100, 100 + len(paths))),
        lambda paths: pd.DataFrame({"path": paths}),
        np.array,
        lambda _: "photos",
    ],
    ids=["bytes", "files", "PIL", "array", "tensor", "column", "table", "paths", "directory"],
)
def test_every_input_type_gives_the_same_model(data, convert):
    paths, labels = data
    expected = build_estimator().fit(paths, labels).predict_proba(paths)
    images = convert(paths)
    model = build_estimator().fit(images, pd.Series(labels))
    np.testing.assert_allclose(model.predict_proba(images), expected, atol=1e-4)
    model.save("model")
    predictions = Predictor("model").predict(images)
    assert [prediction.label for prediction in predictions] == labels
    assert all(prediction.source is not None for prediction in predictions)


def test_integer_labels_survive_saving_and_pickling(data):
    paths = data[0]
    labels = np.repeat([10, 2, -1], 8)
    model = build_estimator().fit(paths, labels, groups=np.arange(24) // 2)
    assert model.class_figures_[10].independent_photos <= 4
    model.save("model")
    for restored in (PhotoClassifier.load("model"), pickle.loads(pickle.dumps(model))):
        assert restored.classes_.tolist() == [-1, 2, 10]
        assert restored.expected_accuracy_ == model.expected_accuracy_
        np.testing.assert_allclose(
            restored.predict_proba(paths), model.predict_proba(paths), atol=1e-4
        )
    assert clone(PhotoClassifier.load("model")).fit(*data).predict(paths[0]).tolist() == ["finch"]
    assert run_dakb("test", "model") == 0


def test_fit_reads_labels_from_class_directories(data):
    assert build_estimator().fit("photos").score(*data) == 1


def test_suggest_needs_no_fit_and_only_random_samples_are_scored(data):
    paths, labels = map(np.array, data)
    model = build_estimator()
    first = model.suggest(paths, 6)
    assert set(labels[first]) == set(CLASSES)
    assert len(set(first)) == 6
    assert model.fit(paths[first], labels[first]).expected_accuracy_ is None
    selected = first + model.suggest(paths, 10)
    assert len(set(selected)) == 16
    model.fit(paths[selected], labels[selected])
    assert model.record_.evaluation.scores[0].image_count == 2
    white = [Image.new("RGB", (40, 40), (255, 255, shade)) for shade in (250, 255)]
    assert model.is_unfamiliar(white).all()
    assert sorted(model.unfamiliar_groups(white)[0]) == [0, 1]
    assert model.guess(paths, ["a", "b"]).shape == (24, 2)


@pytest.mark.parametrize(
    ("build_arguments", "message"),
    [
        (lambda paths, labels: (paths, labels[1:]), "24 images, and labels of shape"),
        (lambda paths, labels: (paths, [None, *labels[1:]]), "image 0 has no label"),
        (lambda paths, labels: (paths, [1, *labels[1:]]), "all strings, or all whole numbers"),
        (lambda paths, labels: (paths, ["gull"] * 24), "two classes or more"),
        (lambda paths, labels: (["absent.png", *paths[1:]], labels), "absent.png: missing"),
        (
            lambda paths, labels: (pd.DataFrame({"a": paths, "b": labels}), labels),
            "column of images",
        ),
        (lambda paths, labels: (paths,), "give a label for each image"),
    ],
)
def test_invalid_input_is_rejected_before_any_embedding(
    data, build_arguments, message, loaded_rows
):
    with pytest.raises(UserError, match=message):
        build_estimator().fit(*build_arguments(*data))
    assert not loaded_rows


def test_predict_requires_a_fit(data):
    with pytest.raises(NotFittedError):
        build_estimator().predict(data[0])


def test_changed_parameter_takes_effect_at_the_next_fit(data):
    paths, labels = data
    model = build_estimator().fit(paths, labels)
    probabilities = model.predict_proba(paths)
    embeddings = model.transform(paths)
    model.set_params(image_size=48)
    clone(model).transform(paths[0])  # This replaces the extractor that clones share.
    np.testing.assert_array_equal(model.predict_proba(paths), probabilities)
    assert not np.allclose(model.fit(paths, labels).transform(paths), embeddings)


def test_manual_examples_run(data, monkeypatch):
    def load_tiny_config(name, **_):
        return load_config(name, image_size=32, options=TINY_DEFAULT)

    monkeypatch.setattr(estimator, "load_config", load_tiny_config)
    write_images(Path("new_photos"), {"": 10}, ["unlabelled"])
    page = (REPOSITORY / "docs/python.md").read_text(encoding="utf-8")
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, namespace)
    assert namespace["scores"].mean() == 1
    assert len(namespace["to_label"]) == 10
