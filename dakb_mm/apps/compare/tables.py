"""Writes the tables of a comparison, each as Markdown, CSV and a plot."""

from pathlib import Path
from statistics import fmean

from ...evaluation.functional.intervals import Estimate, compute_mean_estimate
from ...utils.files import OutputManifest, escape_markdown, format_csv
from ...visualization.charts import plot_gains
from .plan import ComparisonData
from .summary import RowSummary

_BENCHMARK_TITLES = {"cub": "CUB", "cars": "Cars", "aircraft": "Aircraft", None: "CUB"}


def list_table_files(markdown_path: Path) -> list[Path]:
    """Return the paths of a table's Markdown, CSV and PNG files."""
    return [markdown_path.with_suffix(suffix) for suffix in (".md", ".csv", ".png")]


def write_study_table(
    outputs: OutputManifest,
    path: Path,
    study_name: str,
    data: ComparisonData,
    rows: list[RowSummary],
) -> None:
    """Write the table of one study on one dataset.

    Args:
        outputs: Guards against overwriting a file that the command did not write.
        path: The Markdown file. The CSV file and the plot are written beside it.
        study_name: The name in the title.
        data: The dataset.
        rows: The rows, baseline first.
    """
    baseline = rows[0]
    split = "test" if data.evaluation_split == "test" else "validation"
    seeds = "1 seed" if baseline.seed_count == 1 else f"{baseline.seed_count} seeds"
    markdown = _format_document(
        f"{escape_markdown(study_name)} on {escape_markdown(data.name)}",
        f"{baseline.image_count} {split} images, {seeds}. "
        f"Gains are over {escape_markdown(baseline.name)}, "
        "with paired 95% intervals. Costs in brackets leave out the classifier.",
        [_to_markdown_row(row, data) for row in rows],
    )
    plot = plot_gains([(row.name, row.top1, row.gain) for row in rows])
    _write_files(outputs, path, markdown, [_to_csv_row(row) for row in rows], plot)


def write_overview_table(
    outputs: OutputManifest,
    path: Path,
    study_name: str,
    rows_by_dataset: dict[str, list[RowSummary]],
) -> None:
    """Write the table of one study over several datasets, with their unweighted mean.

    Args:
        outputs: Guards against overwriting a file that the command did not write.
        path: The Markdown file. The CSV file and the plot are written beside it.
        study_name: The name in the title.
        rows_by_dataset: Each dataset's rows. A row that is missing from any dataset is omitted.
    """
    tables = {data: {row.name: row for row in rows} for data, rows in rows_by_dataset.items()}
    first_table = next(iter(tables.values()))
    names = [name for name in first_table if all(name in table for table in tables.values())]
    markdown_rows = []
    csv_rows = []
    gains = []
    for name in names:
        rows = {data: table[name] for data, table in tables.items()}
        top1 = fmean(row.top1 for row in rows.values())
        gain = _compute_mean_gain([row.gain for row in rows.values()])
        reference_gain = _compute_mean_gain([row.reference_gain for row in rows.values()])
        values = {"Model": escape_markdown(name)}
        for data, row in rows.items():
            # The leading space keeps a dataset named "Mean" distinct from that column.
            values[f" {escape_markdown(data)}"] = _format_top1_and_gain(row.top1, row.gain)
            csv_rows.append({"data": data, **_to_csv_row(row)})
        values["Mean"] = _format_top1_and_gain(top1, gain)
        values["Mean, against"] = _format_reference(
            first_table[name].reference_name, reference_gain
        )
        markdown_rows.append(values)
        gains.append((name, top1, gain))
    caption = f"Top-1, then the gain over {escape_markdown(names[0])} with its paired 95% interval."
    markdown = _format_document(escape_markdown(study_name), caption, markdown_rows)
    _write_files(outputs, path, markdown, csv_rows, plot_gains(gains))


def format_markdown_table(rows: list[dict[str, str]]) -> list[str]:
    """Return the lines of a Markdown table of ``rows``, omitting the columns that are empty."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    body = [[row[column] for column in columns] for row in rows]
    return [f"| {' | '.join(values)} |" for values in [columns, ["---"] * len(columns), *body]]


def format_gain(gain: Estimate | None) -> str:
    """Format a gain as ``+1.2 (+0.3 to +2.1)``, or None as an empty string."""
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*gain) if gain else ""


def _write_files(
    outputs: OutputManifest,
    path: Path,
    markdown: str,
    csv_rows: list[dict[str, object]],
    plot: bytes,
) -> None:
    csv = format_csv([csv_rows[0].keys(), *(row.values() for row in csv_rows)])
    contents = [text.encode("utf-8", "backslashreplace") for text in (markdown, csv)]
    for target, content in zip(list_table_files(path), [*contents, plot], strict=True):
        with outputs.write_file(target) as temporary_path:
            temporary_path.write_bytes(content)


def _compute_mean_gain(gains: list[Estimate | None]) -> Estimate | None:
    return compute_mean_estimate(list(filter(None, gains))) if all(gains) else None


def _to_csv_row(row: RowSummary) -> dict[str, object]:
    """Map a summary to the CSV columns, whose names and order are a stable format."""
    missing = (None, None, None)
    values = {
        "name": row.name,
        "images": row.image_count,
        "seeds": row.seed_count,
        "top1": row.top1,
        "top1_deviation": row.top1_std,
        "mean_class": row.mean_per_class,
        "paper": row.paper_top1,
        "gate_range": row.gate_range,
        "training_seconds": row.training_seconds,
        **dict(zip(("gain", "gain_low", "gain_high"), row.gain or missing, strict=True)),
        **row.cost._asdict(),
        "rival": row.reference_name,
    }
    reference_columns = ("rival_gain", "rival_low", "rival_high")
    values.update(zip(reference_columns, row.reference_gain or missing, strict=True))
    return {
        column: round(value, 4) if isinstance(value, float) else value
        for column, value in values.items()
    }


def _to_markdown_row(row: RowSummary, data: ComparisonData) -> dict[str, str]:
    cost = row.cost
    deviation = "" if row.top1_std is None else f" ± {row.top1_std:.1f}"
    return {
        "Model": escape_markdown(row.name),
        "Top-1": f"{row.top1:.1f}{deviation}",
        "Gain": format_gain(row.gain),
        "Against": _format_reference(row.reference_name, row.reference_gain),
        "Mean per class": f"{row.mean_per_class:.1f}" if data.benchmark == "aircraft" else "",
        f"Paper, full {_BENCHMARK_TITLES[data.benchmark]}": f"{row.paper_top1 or ''}",
        "Gate range": "" if row.gate_range is None else f"{row.gate_range:.2f}",
        "M parameters": _format_cost(cost.parameters, cost.classifier_parameters, 1e6),
        "GFLOPs": _format_cost(cost.flops, cost.classifier_flops, 1e9),
        "Training, min": f"{row.training_seconds / 60:.1f}",
        "ms an image": f"{cost.milliseconds:.0f}",
    }


def _format_document(title: str, caption: str, rows: list[dict[str, str]]) -> str:
    return "\n".join([f"# {title}", "", caption, "", *format_markdown_table(rows), ""])


def _format_reference(name: str | None, gain: Estimate | None) -> str:
    return f"{escape_markdown(name)}: {format_gain(gain)}" if name and gain else ""


def _format_top1_and_gain(top1: float, gain: Estimate | None) -> str:
    return f"{top1:.1f}, {format_gain(gain)}" if gain else f"{top1:.1f}"


def _format_cost(total: int, classifier: int, unit: float) -> str:
    return f"{total / unit:.2f} ({(total - classifier) / unit:.2f})"
