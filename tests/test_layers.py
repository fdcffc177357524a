"""Imports point down the layout table in CONTRIBUTING.md."""

import ast
import importlib.util

import pytest
from helpers import REPOSITORY

# From the top down. A subpackage that is listed is a unit of its own, apart from its parent.
APPLICATION_LAYERS = [
    {"apps"},
    {"apis"},
    {"visualization"},
    {"fit"},
    {"datasets.custom"},
]
CORE_LAYERS = [
    {"engine"},
    {"evaluation"},
    {"features"},
    {"datasets"},
    {"checkpoints"},
    {"models"},
    {"ops", "images", "evaluation.functional"},
    {"utils"},
    {"version"},
]
DEPTHS = {
    unit: depth for depth, layer in enumerate(APPLICATION_LAYERS + CORE_LAYERS) for unit in layer
}
MM_PACKAGES = {"mmengine", "mmcv", "mmpretrain"}


def get_unit(module):
    """Return the longest key of ``DEPTHS`` that contains ``module``, or else its top package."""
    top_package, *parts = module.split(".")
    if top_package == "dakb_mm":
        for length in range(len(parts), 0, -1):
            unit = ".".join(parts[:length])
            if unit in DEPTHS:
                return unit
    return top_package


def list_imported_modules(source, package):
    """Return the absolute name of each import in ``source``, including those in functions."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


@pytest.fixture(scope="module")
def imports():
    """The ``(file, its unit, imported unit)`` of each import that leaves its unit."""
    result = set()
    for path in (REPOSITORY / "dakb_mm").rglob("*.py"):
        file = path.relative_to(REPOSITORY)
        if file.as_posix() == "dakb_mm/__init__.py":
            continue  # It imports every package, to register their classes.
        unit = get_unit(".".join(file.with_suffix("").parts))
        assert unit in DEPTHS, f"{file} belongs to no layer"
        modules = list_imported_modules(
            path.read_text(encoding="utf-8"), ".".join(file.parent.parts)
        )
        result |= {(file.as_posix(), unit, used) for used in map(get_unit, modules) if used != unit}
    return sorted(result)


@pytest.mark.parametrize(
    "source",
    [
        "from ...datasets.custom.own_images import OwnImages",
        "from ...datasets import custom",
        "from dakb_mm.datasets.custom import OwnImages",
        "def load():\n    import dakb_mm.datasets.custom.columns",
    ],
)
def test_every_form_of_import_is_detected(source):
    modules = list_imported_modules(source, "dakb_mm.engine.hooks")
    assert list(map(get_unit, modules)) == ["datasets.custom"]


def test_each_package_imports_only_lower_layers(imports):
    """The core is below the application, so this also keeps it free of application packages."""
    upward_imports = [
        (file, used)
        for file, unit, used in imports
        if used in ("dakb_mm", "dakb_cli") or (used in DEPTHS and DEPTHS[used] <= DEPTHS[unit])
    ]
    assert upward_imports == []


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("fit", {*MM_PACKAGES, "checkpoints"}),
        ("evaluation.functional", MM_PACKAGES),
        ("models", DEPTHS.keys() - {"ops", "utils"}),
    ],
    ids=["fit", "evaluation.functional", "models"],
)
def test_restricted_package_has_no_forbidden_import(imports, package, forbidden):
    assert [
        (file, used) for file, unit, used in imports if unit == package and used in forbidden
    ] == []
