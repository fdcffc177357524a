import pytest
import torch
from helpers import find_changed_weights, read_weights
from mmpretrain.registry import MODELS

from dakb_mm import Predictor
from dakb_mm.checkpoints.stored_config import sanitize_model_config
from dakb_mm.features.reduction import fit_reductions
from dakb_mm.utils.errors import UserError


def build_classifier(**pooling_kwargs):
    return MODELS.build(
        {
            "type": "FineGrainedClassifier",
            "backbone": {"type": "TimmFeatures", "model_name": "test_resnet", "pretrained": False},
            "neck": [
                {"type": "DualAttention"},
                {"type": "KernelBilinearPooling", "reduced_channels": 8, **pooling_kwargs},
            ],
            "head": {"type": "LinearClsHead", "num_classes": 3},
        }
    )


def test_in_channels_are_inferred_along_a_neck_list():
    model = build_classifier()
    assert [module.in_channels for module in (*model.neck, model.head)] == [96, 96, 36]
    assert not model.neck[1].reduction.is_fitted and not model.neck[1].standardization.steps


def test_wrong_in_channels_names_the_index_in_the_neck_list():
    with pytest.raises(UserError, match=r"model\.neck\.1\.in_channels=96"):
        build_classifier(in_channels=64)


def test_reduction_and_then_mean_are_fitted_through_a_neck_list():
    model = build_classifier()
    images = torch.randint(256, (6, 3, 64, 64), dtype=torch.uint8)
    (line,) = fit_reductions(model, images.__getitem__, 6, 6, seed=0)
    assert "from 96 to 8 channels" in line
    (outputs,) = model.extract_feat(model.data_preprocessor({"inputs": images})["inputs"])
    centre = model.neck[1].standardization.centre
    torch.testing.assert_close(outputs.mean(0), centre, atol=1e-2, rtol=0)


def test_pretrained_initializes_the_whole_model(either_run):
    predictor = Predictor(either_run)
    config = sanitize_model_config(predictor.record.metadata.model_config)
    config["backbone"]["pretrained"] = False
    model = MODELS.build({**config, "pretrained": str(predictor.path)})
    model.init_weights()
    assert not find_changed_weights(read_weights(predictor.path), model.state_dict())
