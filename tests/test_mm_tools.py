"""MMPretrain's analysis and visualisation tools run on our configs, as docs/mm_tools.md says."""

import inspect
import runpy
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import mmengine
import mmpretrain
import numpy as np
import pytest
from helpers import CLASSES, REPOSITORY, build_tiny_config, run_dakb
from sklearn.manifold import TSNE

from dakb_mm.apis import list_shipped_configs, train

UPSTREAM = Path(mmpretrain.__file__).parent / ".mim"
TOOLS = {
    path.stem: path
    for directory in ("analysis_tools", "visualization", "misc")
    for path in (UPSTREAM / "tools" / directory).glob("*.py")
    if path.stem != "utils"
}
STOCK_CONFIG = UPSTREAM / "configs/resnet/resnet18_8xb32_in1k.py"
CONFIGS = list_shipped_configs()


@pytest.fixture(autouse=True)
def isolate_tool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    matplotlib.use("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def work_dir(image_root, tmp_path_factory):
    """A run of dakb_convnext_own, with the predictions of its test in pred.pkl."""
    directory = tmp_path_factory.mktemp("tools")
    train(build_tiny_config(image_root, directory))
    config = directory / "config.py"
    assert run_dakb("test", config, directory, "--out", directory / "pred.pkl") == 0
    return directory


def run_tool(name, *arguments):
    sys.argv[:] = map(str, (name, *arguments))
    runpy.run_path(str(TOOLS[name]), run_name="__main__")


def test_manual_names_every_tool():
    manual = (REPOSITORY / "docs/mm_tools.md").read_text(encoding="utf-8")
    assert [name for name in TOOLS if f"{name}.py" not in manual] == []


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ("dakb_vgg16_cub", [], [1.0] * 55 + [1e-3] * 30),
        ("dakb_best_own", ["train_cfg.max_epochs=3"], [2e-6, 1e-6]),
        (
            "dakb_resnet50_tuned_cub",
            ["param_scheduler.0.warm_up=0"],
            1e-3 * (1 + np.cos(np.pi * (np.arange(12) + 0.5) / 12)),
        ),
    ],
)
def test_vis_scheduler_draws_both_stages(config, options, expected):
    options = ["--cfg-options", *options] if options else []
    run_tool("vis_scheduler", CONFIGS[config], "--not-show", *options)
    np.testing.assert_allclose(plt.gca().lines[0].get_ydata(), expected)


def test_analyze_logs(work_dir):
    (log,) = work_dir.glob("*/vis_data/2*.json")
    run_tool("analyze_logs", "plot_curve", log, "--keys", "accuracy/top1", "--out", "curve.png")
    run_tool("analyze_logs", "cal_train_time", log)
    assert Path("curve.png").is_file()


def test_analyze_results(work_dir):
    arguments = ("--out-dir", "out", "--topk", 1)
    run_tool("analyze_results", work_dir / "config.py", work_dir / "pred.pkl", *arguments)
    assert list(Path("out").rglob("*.png"))


@pytest.mark.parametrize("source", ["pred.pkl", "epoch_4.pth"])
def test_confusion_matrix(work_dir, source):
    run_tool("confusion_matrix", work_dir / "config.py", work_dir / source, "--out", "matrix.pkl")
    assert mmengine.load("matrix.pkl").sum(1).tolist() == [3, 3, 3]


def test_eval_metric(work_dir, capsys):
    run_tool("eval_metric", work_dir / "pred.pkl", "--metric", "type=Accuracy")
    assert "accuracy/top1" in capsys.readouterr().out


def test_get_flops(capsys):
    run_tool("get_flops", CONFIGS["dakb_demo"], "--shape", 32)
    assert "Flops: " in capsys.readouterr().out


def test_print_config(capsys):
    run_tool("print_config", CONFIGS["dakb_vgg16_cub"])
    assert "KernelBilinearHead" in capsys.readouterr().out


def test_verify_dataset(work_dir):
    run_tool("verify_dataset", work_dir / "config.py", "--out-path", "broken.log")
    assert not Path("broken.log").exists()


def test_browse_dataset_draws_original_images(work_dir):
    arguments = ("--not-show", "-n", 1, "-o", "out", "--mode", "original")
    run_tool("browse_dataset", work_dir / "config.py", *arguments)
    assert len(list(Path("out").iterdir())) == 1


@pytest.mark.parametrize("is_stock", [False, True])
def test_browse_dataset_draws_transformed_images(work_dir, image_root, is_stock):
    arguments = [work_dir / "config.py"]
    if is_stock:
        dataset = "train_dataloader.dataset"
        arguments = [STOCK_CONFIG, "--cfg-options", f"{dataset}.data_root={image_root}"]
        arguments += [f"{dataset}.classes=[{','.join(CLASSES)}]"]
    arguments += ["--not-show", "-n", 1, "-o", "out"]
    try:
        run_tool("browse_dataset", *arguments)
    except TypeError as error:  # The tool calls a private function of matplotlib that has changed.
        assert "adjust_bbox()" in str(error)
    else:
        assert len(list(Path("out").iterdir())) == 1


@pytest.mark.parametrize("is_stock", [False, True])
def test_vis_tsne(work_dir, is_stock):
    arguments = [work_dir / "config.py", "--checkpoint", work_dir / "epoch_4.pth"]
    if is_stock:
        arguments = [STOCK_CONFIG, "--test-cfg", work_dir / "config.py", "--max-num-samples", 2]
    arguments += ["--work-dir", "out", "--perplexity", 2, "--n-iter", 250]
    if "n_iter" in inspect.signature(TSNE).parameters:
        run_tool("vis_tsne", *arguments)
    else:  # scikit-learn 1.7 removed it. The tool has saved the features by then.
        with pytest.raises(TypeError, match="n_iter"):
            run_tool("vis_tsne", *arguments)
    assert list(Path("out").rglob("feat_*.npy"))


def test_vis_cam(work_dir, image_root):
    pytest.importorskip("pytorch_grad_cam")
    image = next(image_root.rglob("*.png"))
    arguments = (work_dir / "config.py", work_dir / "epoch_4.pth", "--save-path", "cam.png")
    run_tool("vis_cam", image, *arguments)
    assert Path("cam.png").is_file()
