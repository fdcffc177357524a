import pytest
import torch
from helpers import build_closed_form_config

from dakb_mm import Predictor
from dakb_mm.apis import train
from dakb_mm.checkpoints import ModelMetadata
from dakb_mm.engine.class_weights import resolve_weighted_prior
from dakb_mm.utils.errors import UserError


def build_loss_options(class_weight):
    return {"model.head.loss": {"type": "CrossEntropyLoss", "class_weight": class_weight}}


def test_prior_is_the_minimizer_of_the_weighted_cross_entropy():
    weights = [1.0, 5.0, 2.0]
    sizes = [8, 2, 1]
    model_config = {"head": {"loss": {"class_weight": weights}}}
    metadata = ModelMetadata(model_config, {}, ("a", "b", "c"), class_sizes=sizes)
    logits = resolve_weighted_prior(metadata).double().log().requires_grad_()
    labels = torch.arange(3).repeat_interleave(torch.tensor(sizes))
    class_weight = torch.tensor(weights).double()
    torch.nn.functional.cross_entropy(logits.expand(11, 3), labels, class_weight).backward()
    assert logits.grad.abs().max() < 1e-12
    assert resolve_weighted_prior(metadata, "equal").tolist() == weights


@pytest.mark.parametrize("always_use_runner", [True, False])
def test_closed_form_fit_applies_class_weights(image_root, tmp_path, always_use_runner):
    cfg = build_closed_form_config(image_root, tmp_path, build_loss_options([1, 1, 10]))
    train(cfg, always_use_runner=always_use_runner)
    expected = torch.tensor([0.25, 0.25, 2.5]).log()
    torch.testing.assert_close(Predictor(tmp_path).cross_validation.log_prior, expected)


@pytest.mark.parametrize("class_weight", [[1, 1], [1, 1, 0]])
def test_invalid_class_weights_are_refused_before_training(image_root, tmp_path, class_weight):
    cfg = build_closed_form_config(image_root, tmp_path / "run", build_loss_options(class_weight))
    with pytest.raises(UserError, match="class_weight"):
        train(cfg)
    assert not (tmp_path / "run").exists()
