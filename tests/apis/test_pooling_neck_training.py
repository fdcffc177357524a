"""The training interfaces, on a list of necks, a multi-label model and a retriever."""

from pathlib import Path

import mmpretrain
import pytest
import torch
from helpers import build_closed_form_config, build_tiny_config, read_weights
from manual_examples import read_examples, write_config
from mmpretrain.models import ImageToImageRetriever

from dakb_mm import PhotoClassifier, Predictor
from dakb_mm.apis import evaluate, load_config, train
from dakb_mm.apis.model import build_pretrained_extractor
from dakb_mm.engine.runners import compiling
from dakb_mm.utils.errors import UserError

SIGMOID_LOSS = {"model.head.loss": {"type": "CrossEntropyLoss", "use_sigmoid": True}}


def use_pooling_neck(cfg, **kwargs):
    cfg.model.neck = [cfg.model.neck, {"type": "KernelBilinearPooling", "reduced_channels": 8}]
    cfg.model.neck[1].update(kwargs)
    cfg.model.head = {"type": "LinearClsHead", "num_classes": None}
    return cfg


def test_stage1_fits_the_neck_and_a_test_restores_its_stored_arguments(image_root, tmp_path):
    options = {"train_cfg.max_epochs": 2, "train_cfg.stage1_optimizer.lr": 0.01}
    cfg = use_pooling_neck(build_tiny_config(image_root, tmp_path, options), gamma=-0.1)
    cfg.default_hooks.fit_reduction = None
    result = train(cfg)
    weights = read_weights(result.checkpoint)
    assert weights["neck.1.reduction.is_fitted"] and weights["neck.1.standardization.centre"].any()
    del cfg.model.neck[1]["gamma"]
    assert evaluate(cfg, result.checkpoint).scores[0].metrics == result.scores[-1].metrics
    is_supported = compiling._SUPPORTED_SETTINGS == compiling._REQUIRED_SETTINGS
    network = Predictor(tmp_path).network
    assert compiling.should_compile(network, torch.device("cuda"), 10**6) == is_supported


def test_closed_form_fit_works_on_a_pooling_neck(image_root, tmp_path):
    cfg = use_pooling_neck(build_closed_form_config(image_root, tmp_path), first_order=0.5)
    assert train(cfg, always_use_runner=False).scores[-1].metrics["accuracy/top1"] > 80
    assert Predictor(tmp_path).predict(image_root / "test/wren/0.png")[0].label == "wren"


def test_closed_form_fit_and_estimator_refuse_a_multi_label_model(image_root, tmp_path):
    cfg = build_closed_form_config(image_root, tmp_path / "fit", SIGMOID_LOSS)
    with pytest.raises(UserError, match="the closed-form fit needs one label"):
        train(cfg, always_use_runner=False)
    options = {**SIGMOID_LOSS, "train_cfg.max_epochs": 1}
    result = train(build_tiny_config(image_root, tmp_path / "run", options))
    with pytest.raises(UserError, match="PhotoClassifier needs one label"):
        PhotoClassifier.load(result.checkpoint)


def test_extractor_loads_the_classifiers_pretrained_checkpoint(image_root, tmp_path):
    cfg = build_closed_form_config(image_root, tmp_path)
    weights = build_pretrained_extractor(cfg, "cpu", "full", None).model.state_dict()
    weights["head.reduction.weight"].fill_(0.5)
    torch.save(weights, tmp_path / "model.pth")
    cfg.model.pretrained = str(tmp_path / "model.pth")
    model = build_pretrained_extractor(cfg, "cpu", "full", None).model
    assert (model.head.reduction.weight == 0.5).all()


def test_get_model_loads_a_retriever_that_has_test_data(image_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").symlink_to(image_root)
    test_settings = "test_dataloader = train_dataloader\ntest_evaluator = []\ntest_cfg = dict()\n"
    write_config("retrieval.py", read_examples("other_heads.md")[1] + test_settings)
    result = train(load_config("retrieval.py", options={"train_cfg.max_epochs": 1}))
    assert isinstance(
        mmpretrain.get_model("retrieval.py", result.checkpoint), ImageToImageRetriever
    )


@pytest.mark.parametrize(("standardize", "lr"), [(True, 1.0), (False, 0.01)])
def test_learning_rate_must_suit_the_necks_standardization(standardize, lr, image_root, tmp_path):
    options = {"train_cfg.max_epochs": 2, "train_cfg.stage1_optimizer.lr": lr}
    cfg = use_pooling_neck(
        build_tiny_config(image_root, tmp_path, options), standardize=standardize
    )
    with pytest.raises(UserError, match=f"model.neck.1.standardize={not standardize}"):
        train(cfg)
