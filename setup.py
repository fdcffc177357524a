"""Package layout. Metadata and tool settings are in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

# configs/ stays at the top level, as in every MM project, and is installed as dakb_mm/configs.
config_subpackages = ["", *(f".{name}" for name in find_namespace_packages("configs"))]

setup(
    packages=find_packages(include=["dakb_mm*", "dakb_cli*"])
    + [f"dakb_mm.configs{suffix}" for suffix in config_subpackages],
    package_dir={"dakb_cli": "dakb_cli", "dakb_mm": "dakb_mm", "dakb_mm.configs": "configs"},
    package_data={
        "dakb_mm.checkpoints.migrations": ["*.json"],
        "dakb_mm.apps.label": ["static/*", "templates/*.html"],
        "dakb_mm.apps.report": ["templates/*.html"],
        "dakb_mm.apps.serve": ["static/*", "templates/*.html"],
        "dakb_mm.apps.web": ["static/*", "templates/*.html"],
    },
)
