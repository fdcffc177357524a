"""Ends a run: marks its record as final, and makes its model the work dir's active one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mmengine.dist import barrier, is_main_process

from ..checkpoints import ModelRecord, WorkDir
from ..engine.plan import RunResult
from .diagnostics import describe_diagnostics, write_diagnostic_tables


def finalize_model(
    record: ModelRecord,
    work_dir: WorkDir,
    run_dir: WorkDir,
    model_name: str,
    write_model: Callable[[ModelRecord], None],
    notes: Sequence[str] = (),
) -> RunResult:
    """Write the final model and its diagnostics, and archive any earlier model.

    Every rank must call this, and only the first writes.

    Args:
        record: With the final scores in its evaluation.
        work_dir: The run's work dir.
        run_dir: Where the run was written: ``work_dir`` or its staging directory.
        model_name: The name of the model's file in ``run_dir``.
        write_model: Writes that file, given the finished record.
        notes: Shown before the diagnostics.

    Returns:
        The model's path in ``work_dir``, its scores and the notes.
    """
    record = replace(record, state=replace(record.state, is_finished=True))
    notes = [*notes, *describe_diagnostics(record)]
    if is_main_process():
        notes += write_diagnostic_tables(record, run_dir)
        write_model(record)
        run_dir.mark_finished(Path(model_name))
        archive = work_dir.promote_staged_run()
        if archive:
            notes.append(f"The earlier model is now in {archive}.")
    barrier()
    return RunResult(
        str(work_dir.directory.absolute() / model_name), record.evaluation.scores, notes
    )
