"""Reads study files, which list the models to compare."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ...apis.config import find_config, list_shipped_configs
from ...utils.errors import UserError


@dataclass
class StudyRow:
    """One model of a study. The fields after ``name`` are the keys of a row in a study file.

    Attributes:
        name: The row's name in the tables.
        config: The config file.
        options: Config overrides, by dotted key.
        image_size: The crop size, or None for the config's.
        paper: The paper's top-1 accuracy, by benchmark name.
        against: The name of an earlier row to compare with, in addition to the baseline.
    """

    name: str
    config: Path
    options: dict[str, Any] = field(default_factory=dict)
    image_size: int | None = None
    paper: dict[str, float] = field(default_factory=dict)
    against: str | None = None


@dataclass
class Study:
    """Models to compare. The first row is the baseline, and ``--rows`` sets ``is_subset``."""

    name: str
    rows: list[StudyRow]
    is_subset: bool = False


def load_studies(sources: Sequence[str], row_names: Sequence[str] | None = None) -> list[Study]:
    """Load studies by path or by shipped name.

    Args:
        sources: Studies and plain configs. The plain configs together form one more study.
        row_names: If given, keep only these rows and each study's baseline.

    Returns:
        The studies, whose names are distinct.
    """
    shipped_studies = list_shipped_configs("studies")
    studies = []
    config_rows = []
    for source in sources:
        try:
            path = shipped_studies.get(source) or find_config(source)
        except UserError as error:
            raise UserError(f"{error}; or a study: {', '.join(shipped_studies)}") from error
        content = Config.fromfile(path).to_dict()
        if "rows" in content:
            studies.append(_parse_study(path, content))
        else:
            config_rows.append(StudyRow(source.removesuffix(".py"), path))
    if config_rows:
        studies.append(Study("comparison", config_rows))
    names = [study.name for study in studies]
    if len(set(names)) < len(names):
        raise UserError(f"study names must be unique, since they name the tables: got {names}")
    return studies if row_names is None else _select_rows(studies, row_names)


def _parse_study(path: Path, content: dict) -> Study:
    if not isinstance(content["rows"], dict) or not content["rows"]:
        raise UserError(f"{path}: rows must map each row's name to dict(config=...)")
    rows: list[StudyRow] = []
    for name, entry in content["rows"].items():
        try:
            row = StudyRow(str(name), **entry)
        except TypeError as error:
            raise UserError(
                f"{path}: row {name!r} takes config, and optionally options, image_size, paper "
                "and against"
            ) from error
        if row.against and row.against not in (earlier.name for earlier in rows):
            raise UserError(f"{path}: row {name!r} has against={row.against!r}, not an earlier row")
        sibling_path = path.parent / row.config
        row.config = find_config(sibling_path if sibling_path.is_file() else row.config)
        row.options = {**content.get("options", {}), **row.options}
        row.image_size = row.image_size or content.get("image_size")
        rows.append(row)
    return Study(path.stem, rows)


def _select_rows(studies: list[Study], row_names: Sequence[str]) -> list[Study]:
    known_names = [row.name for study in studies for row in study.rows]
    for name in row_names:
        if name not in known_names:
            raise UserError(f"no row {name!r}: choose from {', '.join(map(repr, known_names))}")
    subsets = []
    for study in studies:
        selected = [row for row in study.rows[1:] if row.name in row_names]
        subsets.append(Study(study.name, [study.rows[0], *selected], is_subset=True))
    return subsets
