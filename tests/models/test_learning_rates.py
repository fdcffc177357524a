import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.optim import build_optim_wrapper
from mmpretrain.registry import MODELS, PARAM_SCHEDULERS

from dakb_mm.apis import list_shipped_configs, load_config
from dakb_mm.models import BilinearHead, KernelBilinearHead


@pytest.mark.parametrize("head_cls", [KernelBilinearHead, BilinearHead])
@pytest.mark.parametrize(
    ("optimizer_cls", "lr"), [(torch.optim.SGD, 0.01), (torch.optim.AdamW, 1e-4)]
)
def test_only_the_standardized_classifier_trains_at_a_usual_learning_rate(
    head_cls, optimizer_cls, lr
):
    labels = torch.arange(40) % 4
    maps = (torch.rand(4, 32, 3, 3)[labels] + 0.5 * torch.rand(40, 32, 3, 3),)
    losses = []
    for standardize in (True, False):
        head = head_cls(4, 32, standardize=standardize)
        optimizer = optimizer_cls(head.parameters(), lr)
        for _ in range(30):
            loss = F.cross_entropy(head(maps), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] < 1.2 and losses[1] > 1.3


def test_only_configs_on_the_papers_schedule_use_a_plain_classifier():
    for name in list_shipped_configs():
        cfg = load_config(name)
        has_paper_schedule = cfg.train_cfg.get("stage1_optimizer", {}).get("lr") == 1
        # Without the key, a checkpoint of either classifier fits the config.
        assert cfg.model.head.get("standardize") is (False if has_paper_schedule else None), name


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_layer_decay_lowers_the_learning_rate_towards_the_stem(name):
    options = {"model.backbone.model_name": name, "model.backbone.pretrained": False}
    model = MODELS.build(load_config("dakb_vgg16_cub", options=options).model)
    config = {
        "optimizer": {"type": "AdamW", "lr": 1.0, "weight_decay": 0.05},
        "constructor": "LearningRateDecayOptimWrapperConstructor",
        "paramwise_cfg": {"layer_decay_rate": 0.5},
    }
    groups = build_optim_wrapper(model, config).optimizer.param_groups
    learning_rates = [group["lr"] for group in groups]
    assert learning_rates == sorted(learning_rates) and len(set(learning_rates)) >= 5
    assert all((group["lr"] == 1) != group["param_name"].startswith("backbone") for group in groups)


def test_learning_rate_warms_up_and_then_follows_a_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2.0)
    learning_rates = []
    config = {"type": "WarmUpCosineLR", "warm_up": 0.2, "by_epoch": False, "end": 10}
    schedule = PARAM_SCHEDULERS.build(config, default_args={"optimizer": optimizer})
    for _ in range(10):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    np.testing.assert_allclose(
        learning_rates, [0.5, 1.5, *1 + np.cos(np.pi * (np.arange(8) + 0.5) / 8)]
    )
