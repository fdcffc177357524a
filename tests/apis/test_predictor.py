import shutil
import tracemalloc

import mmengine
import numpy as np
import pytest
import torch
from helpers import HOSTILE_CLASSES, build_tiny_config
from PIL import ExifTags, Image

from dakb_mm import Predictor
from dakb_mm.apis import evaluate, load_config, train
from dakb_mm.apis.testing import build_stored_dataset
from dakb_mm.datasets.base import get_image_records
from dakb_mm.utils.errors import UserError


@pytest.fixture(scope="module")
def predictor(dakb_run):
    return Predictor(dakb_run, precision="full")


def test_copied_checkpoint_reproduces_the_runners_test_scores(either_run, tmp_path):
    cfg = load_config(either_run / "config.py", work_dir=tmp_path)
    cfg.test_evaluator = {"type": "DumpResults", "out_file_path": str(tmp_path / "scores.pkl")}
    checkpoint = shutil.copy(evaluate(cfg, either_run).checkpoint, tmp_path / "model.pth")
    expected = mmengine.load(tmp_path / "scores.pkl")

    predictor = Predictor(checkpoint, precision="full")
    paths = [row["img_path"] for row in expected]
    assert [image.path for image in get_image_records(build_stored_dataset(predictor))] == paths
    scores = torch.stack([row["pred_score"] for row in expected])
    torch.testing.assert_close(predictor.compute_logits(paths).softmax(1), scores)


def test_paths_pil_images_and_arrays_agree(predictor, hostile_image_root, tmp_path):
    path = hostile_image_root / "val" / HOSTILE_CLASSES[2] / "0.png"
    image = Image.open(path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = tmp_path / "rotated.png"
    image.rotate(90, expand=True).save(rotated, exif=exif)
    sources = [path, str(path), image, image.convert("RGBA"), np.asarray(image)]
    sources += [rotated, Image.open(rotated)]
    torch.testing.assert_close(
        predictor.compute_logits(sources), predictor.compute_logits(path).expand(7, -1)
    )
    (prediction,) = predictor.predict(np.asarray(image))
    assert prediction.label == HOSTILE_CLASSES[2]
    assert sum(prediction.top.values()) == pytest.approx(1)


def test_flip_averaging_is_invariant_to_mirroring(predictor):
    image = np.random.default_rng(0).integers(0, 255, (32, 32, 3), dtype=np.uint8)
    images = [image, image[:, ::-1]]
    plain = predictor.predict(images)
    averaged = predictor.predict(images, flip=True)
    assert plain[0].top != pytest.approx(plain[1].top)
    assert averaged[0].top == pytest.approx(averaged[1].top, abs=1e-5)


def test_embeddings_retrieve_the_same_class(predictor):
    samples = get_image_records(build_stored_dataset(predictor, "val"))
    embeddings = predictor.describe([sample.path for sample in samples])
    similarity = embeddings @ embeddings.T
    np.testing.assert_allclose(similarity.diagonal(), 1, atol=1e-5)
    nearest = (similarity - 2 * np.eye(len(samples))).argmax(1)
    assert [samples[index].label for index in nearest] == [sample.label for sample in samples]


def test_stream_memory_does_not_grow_with_the_image_count(predictor, monkeypatch):
    monkeypatch.setattr(predictor, "batch_size", 4)
    images = (np.full((300, 300, 3), value, np.uint8) for value in range(100))
    tracemalloc.start()
    assert sum(1 for _ in predictor.stream(images)) == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 * 300 * 300 * 3


def test_unusable_image_raises_in_predict_and_is_an_error_in_stream(predictor):
    images = ["absent.jpg", np.zeros((8, 8, 3)), np.zeros((8, 8, 3), np.uint8)]
    missing, float_image, valid = predictor.stream(images)
    assert (missing.error, missing.label, valid.error) == ("absent.jpg: missing", None, None)
    assert "give uint8" in float_image.error
    with pytest.raises(UserError, match=r"absent\.jpg: missing"):
        predictor.predict(images)


def test_test_split_is_not_used_for_calibration(image_root, tmp_path):
    options = {"val_dataloader.dataset.split": "test", "train_cfg.max_epochs": 1}
    train(build_tiny_config(image_root, tmp_path, options))
    predictor = Predictor(tmp_path)
    assert predictor.record.evaluation.calibration is None
    assert predictor.inference_model.temperature == 1
