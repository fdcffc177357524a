"""Run the Ray Data example of docs/deploying.md on a local Ray, and check its predictions."""

import os
import re
import sys
import tempfile
from pathlib import Path

from tiny_model import train_tiny_model, write_images

from dakb_mm import Predictor

MANUAL = Path(__file__).resolve().parent.parent / "docs/deploying.md"


def configure_local_ray(home: Path) -> None:
    """Confine Ray to this machine. Call this before importing Ray, which reads the settings."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system this means loopback.
    # Unless this file names the provider, Ray asks the clouds' metadata addresses where it runs,
    # even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = str(home)


def main() -> None:
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    (example,) = (block for block in blocks if "map_batches" in block)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        model = Predictor(train_tiny_model(directory), "cpu")
        write_images(directory / "new_photos", 90, 30)
        configure_local_ray(directory)
        import pyarrow.parquet
        import ray

        # Two CPUs for the example's actors, and one to read and write.
        ray.init(
            "local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=10**8
        )
        try:
            exec(example.replace("/shared", name), {"__name__": "__main__"})
        finally:
            ray.shutdown()
        rows = pyarrow.parquet.read_table(directory / "predictions").to_pylist()
        expected = {row.source: row.label for row in model.predict(directory / "new_photos")}
        if len(rows) != len(expected) or {row["path"]: row["label"] for row in rows} != expected:
            sys.exit("Ray's predictions differ from Predictor's.")
        print(f"Ray gave Predictor's prediction for all {len(rows)} images.")


if __name__ == "__main__":
    main()
