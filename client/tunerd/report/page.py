"""The sections of a run's report, as HTML."""

from tunerd.report.charts import charts
from tunerd.report.html import table, text
from tunerd.report.pictures import ShowImage, run_grid
from tunerd.report.run_data import RunData
from tunerd.report.tables import tables_of
from tunerd_proto.text import to_yaml


def report_sections(data: RunData, show: ShowImage | None) -> dict[str, str]:
    """By title, in order. Some are empty. Without `show`, the images are left out."""
    run, tables = data.run, {title: table(rows) for title, rows in tables_of(data).items()}
    return {
        **{title: tables.pop(title, "") for title in ("Overview", "Problems", "Gates")},
        "Curves": charts([data], [change.step for change in data.changes]),
        "Swaps and updates": tables.pop("Swaps and updates", ""),
        "Validation images": run_grid(data, show) if show else "",
        **tables,
        "Spec in force": f"<pre>{text(to_yaml(run.spec))}</pre>",
        "Versions": text(", ".join(f"{name} {version}" for name, version in sorted(run.versions.items()))),
    }
