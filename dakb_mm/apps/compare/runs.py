"""Runs a comparison: trains the unfinished runs, and writes the tables."""

import gc
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from mmengine.config import Config

from ...apis.training import build_runner
from ...checkpoints import WorkDir
from ...engine.config import normalize_config
from ...engine.plan import plan_training
from ...features import compute_fingerprint
from ...features.cache import CACHE_DIRECTORY_NAME, remove_tables
from ...utils.errors import UserError
from ...utils.files import OutputManifest
from .plan import (
    ComparisonData,
    ComparisonSettings,
    build_row_config,
    require_buildable,
    resolve_data,
)
from .records import RecordHook, RunRecord
from .study import Study
from .summary import RowSummary, summarize_rows
from .tables import list_table_files, write_overview_table, write_study_table

_RECORD_FILE_NAME = "record.json"


@dataclass
class ComparisonResult:
    """The Markdown files that were written, and a message for each row that failed to train."""

    table_paths: list[Path] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def run_comparison(
    studies: Sequence[Study],
    data_roots: Sequence[str | Path],
    work_dir: str | Path,
    settings: ComparisonSettings,
) -> ComparisonResult:
    """Run every study on every dataset. Finished runs are reused, and interrupted ones resumed.

    Args:
        studies: The models to compare.
        data_roots: The datasets. With several, each study also gets an overview table.
        work_dir: The directory for the runs and the tables.
        settings: The command's options.

    Returns:
        The tables' paths and the failed rows.

    Raises:
        UserError: If any row is invalid, or a baseline fails to train.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("compare uses one process: give each GPU its own --rows or --data-root")
    work_dir = Path(work_dir).expanduser().absolute()
    datasets = [resolve_data(root, settings.holdout, settings.label_column) for root in data_roots]
    names = [data.name for data in datasets]
    if len(set(names)) < len(names):
        raise UserError(f"--data-root names must be unique, since they name tables: got {names}")
    plans = [
        (study, data, _build_study_configs(study, data, settings, work_dir / "runs"))
        for data in datasets
        for study in studies
    ]
    overview_paths = {}
    if len(datasets) > 1:
        overview_paths = {
            study.name: _get_overview_path(work_dir, study, datasets) for study in studies
        }
    outputs = OutputManifest("compare", settings.force)
    table_paths = [_get_table_path(work_dir, study, data) for study, data, _ in plans]
    result = ComparisonResult([*table_paths, *overview_paths.values()])
    for path in result.table_paths:
        outputs.require_replaceable(*list_table_files(path))

    cache_directory = work_dir / "shared_features"
    summaries: dict[str, dict[str, list[RowSummary]]] = {study.name: {} for study in studies}
    for (study, data, row_configs), table_path in zip(plans, table_paths, strict=True):
        finished = []
        for row, configs in zip(study.rows, row_configs, strict=True):
            try:
                finished.append((row, [_load_or_train(cfg, cache_directory) for cfg in configs]))
            except UserError as error:
                if not finished:
                    raise
                # A row that diverges must not prevent the remaining rows from running.
                result.failures.append(f"{row.name} on {data.name} ({error})")
                continue
            rows = summarize_rows(finished, data.benchmark)
            summaries[study.name][data.name] = rows
            write_study_table(outputs, table_path, study.name, data, rows)
        if study is studies[-1] and not settings.keep_features:
            remove_tables(cache_directory)
    for study_name, path in overview_paths.items():
        write_overview_table(outputs, path, study_name, summaries[study_name])
    return result


def _get_table_path(work_dir: Path, study: Study, data: ComparisonData) -> Path:
    """Return the Markdown path. A subset of rows has its own, so it keeps the full table intact."""
    row_names = [row.name for row in study.rows]
    suffix = f"_rows_{compute_fingerprint(row_names)[:6]}" if study.is_subset else ""
    return work_dir / f"{study.name}_{data.name}_{data.evaluation_split}{suffix}.md"


def _get_overview_path(work_dir: Path, study: Study, datasets: list[ComparisonData]) -> Path:
    table_names = [_get_table_path(work_dir, study, data).name for data in datasets]
    return work_dir / f"{study.name}_{len(datasets)}_sets_{compute_fingerprint(table_names)[:6]}.md"


def _build_study_configs(
    study: Study, data: ComparisonData, settings: ComparisonSettings, runs_directory: Path
) -> list[list[Config]]:
    """Return a validated config for each row and seed, indexed in that order."""
    row_configs = []
    for row in study.rows:
        try:
            seeds = range(settings.seed_count)
            configs = [
                build_row_config(row, data, seed, settings, runs_directory) for seed in seeds
            ]
            if not Path(configs[0].work_dir, _RECORD_FILE_NAME).exists():
                require_buildable(configs[0])
        except UserError as error:
            raise UserError(f"row {row.name!r}: {error}") from error
        row_configs.append(configs)
    return row_configs


def _load_or_train(cfg: Config, cache_directory: Path) -> RunRecord:
    record_path = Path(cfg.work_dir, _RECORD_FILE_NAME)
    if not record_path.exists():
        if WorkDir(cfg.work_dir).list_checkpoints():
            cfg.resume = True
            cfg.load_from = None
        plan = plan_training(normalize_config(cfg))
        with closing(plan.resources):
            runner = build_runner(plan)
            runner.shared_cache_directory = cache_directory
            hook = RecordHook(runner.unwrapped_model)
            runner.register_hook(hook)
            runner.train()
        remove_tables(Path(cfg.work_dir, CACHE_DIRECTORY_NAME))
        hook.record.save(record_path)
        del runner
        gc.collect()  # The runner has reference cycles, which would keep its GPU memory allocated.
    return RunRecord.load(record_path)
