"""Write the HTML report for one or more runs."""

from importlib.util import find_spec
from pathlib import Path

from ..report.comparison import Comparison
from ..report.records import Record


def require_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise ValueError("the report needs matplotlib: pip install matplotlib")


def write_report(runs: dict[str, list[Record]], output_path: Path, comparison: Comparison | None = None) -> Path:
    require_matplotlib()
    from ..report.html import render_report

    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(render_report(runs, comparison), encoding="utf-8")
    return output_path
