"""Write model-index.yml and the tables of docs/reference.md from the code."""

import inspect
from pathlib import Path
from typing import Any

import yaml
from mmpretrain import registry

from dakb_mm.apis import list_shipped_configs, load_config
from dakb_mm.models.config import list_branches
from dakb_mm.utils.registry import get_constructor_arguments, is_dakb_class

REPOSITORY = Path(__file__).parent.parent
MARKER = "<!-- `make docs` writes the rest of this page. -->"
SECTIONS = {
    "Models": ("MODELS",),
    "Data": ("DATASETS", "TRANSFORMS", "METRICS"),
    "Training": ("RUNNERS", "LOOPS", "HOOKS", "OPTIM_WRAPPERS", "PARAM_SCHEDULERS"),
}
# The runner supplies these, or the page names them once for all classes.
UNLISTED_ARGUMENTS = {
    *("runner", "dataloader", "optimizer", "seen_images", "model_classes", "table"),
    *("loss", "topk", "cal_acc", "init_cfg"),
}
DATASET_TITLES = {
    "CUB200": "CUB-200-2011",
    "Cars196": "Stanford Cars",
    "Aircraft100": "FGVC-Aircraft",
}
COLLECTIONS = {"DAKB": "dakb", "Pyramid LSTM": "pyramid", "Baselines": "comparing"}


def format_arguments(cls: type) -> str:
    """List the constructor arguments that this package defines for a class, with defaults."""
    bases = filter(is_dakb_class, cls.__mro__)
    constructors = (vars(base)["__init__"] for base in bases if "__init__" in vars(base))
    names = [name for function in constructors for name in inspect.signature(function).parameters]
    defaults = get_constructor_arguments(cls)
    return ", ".join(
        f"`{name}`" if defaults[name] is inspect.Parameter.empty else f"`{name}={defaults[name]!r}`"
        for name in dict.fromkeys(names)
        if name in defaults and name not in UNLISTED_ARGUMENTS
    )


def render_reference() -> str:
    """Return docs/reference.md: its current introduction, then a table for each section."""
    introduction = (
        (REPOSITORY / "docs/reference.md").read_text(encoding="utf-8").partition(MARKER)[0]
    )
    lines = [introduction + MARKER]
    for title, registry_names in SECTIONS.items():
        lines += ["", f"## {title}", "", "| Name | Description | Arguments |", "|---|---|---|"]
        for registry_name in registry_names:
            for name, cls in sorted(getattr(registry, registry_name).module_dict.items()):
                if is_dakb_class(cls):
                    summary = cls.__doc__.partition("\n")[0].replace("``", "`")
                    lines.append(f"| `{name}` | {summary} | {format_arguments(cls)} |")
    return "\n".join([*lines, ""])


def build_index_entry(name: str) -> dict[str, Any]:
    """Return the entry in model-index.yml of the shipped config ``name``."""
    cfg = load_config(name)
    modules = [
        module.get("model_name", module["type"])
        for branch in list_branches(cfg.model)
        for module in filter(None, map(branch.get, ("backbone", "neck", "head")))
    ]
    metadata: dict[str, Any] = {"Architecture": list(dict.fromkeys(modules))}
    dataset_type = cfg.train_dataloader.dataset.type
    if dataset_type in DATASET_TITLES:
        metadata["Training Data"] = DATASET_TITLES[dataset_type]
    family = {"dakb": "DAKB", "pyramid": "Pyramid LSTM"}.get(name.partition("_")[0], "Baselines")
    return {
        "Name": name,
        "In Collection": family,
        "Config": f"configs/{name}.py",
        "Metadata": metadata,
    }


def render_model_index() -> str:
    """Return model-index.yml."""
    collections = [
        {"Name": name, "README": f"docs/{page}.md"} for name, page in COLLECTIONS.items()
    ]
    index = {
        "Collections": collections,
        "Models": list(map(build_index_entry, list_shipped_configs())),
    }
    note = "# `make docs` writes this. No weights are published; docs/results.md has the figures.\n"
    return note + yaml.safe_dump(index, sort_keys=False, default_flow_style=None)


RENDERERS = {"docs/reference.md": render_reference, "model-index.yml": render_model_index}

if __name__ == "__main__":
    for path, render in RENDERERS.items():
        (REPOSITORY / path).write_text(render(), encoding="utf-8")
