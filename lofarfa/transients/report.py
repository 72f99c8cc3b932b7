"""report.html: the candidates by rank, the vetoes, and what was searched."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from lofarfa import __version__
from lofarfa.errors import printable
from lofarfa.plots.figures import png_base64
from lofarfa.plots.pages import render
from lofarfa.sky.flux_scale import Scale
from lofarfa.transients.coverage import ELEVATIONS_DEG, area_deg2
from lofarfa.transients.events import Pictures
from lofarfa.transients.figures import candidate_figure
from lofarfa.transients.results import MOST_SHOWN, SearchResults

_MOST_LISTED = 200  # rows of each table; the files have all
_DPI = 130


@lru_cache(maxsize=MOST_SHOWN)
def _drawn(pictures: Pictures, has_flux: bool) -> str:
    """Once, however often a live report is written."""
    return png_base64(candidate_figure(pictures, has_flux), _DPI)


def write_report(
    path: Path,
    results: SearchResults,
    scales: Mapping[float, Scale],
    failures: Sequence[str],
    *,
    running: bool = False,
    earlier: Sequence[Mapping[str, Any]] = (),
) -> None:
    """`earlier` are the rows of sensitivity.ecsv that a watch had before its restart."""
    ranked, vetoed, coverage = results.ranked(), results.vetoed(), results.coverage
    searched = bool(coverage.trials)
    rows = coverage.rows(scales) if searched else []
    limits = [
        (degrees, area_deg2(degrees), np.quantile(found, [0, 0.5, 1]))
        for degrees in ELEVATIONS_DEG
        if (found := [row[f"limit_{degrees}"] for row in rows if "noise" in row])
    ]
    page = render(
        "search.html",
        "lofarfa.transients",
        arrays=", ".join(coverage.spans_s),
        summary=coverage.summary() if searched else None,
        settings=results.settings,
        candidates=[event.row for event in ranked[:_MOST_LISTED]],
        n_candidates=len(ranked),
        figures=[
            _drawn(event.pictures, "flux" in event.row) if event.pictures else None
            for event in ranked[:MOST_SHOWN]
        ],
        vetoed=[event.row for event in sorted(vetoed, key=lambda event: -event.row["snr"])[:_MOST_LISTED]],
        classes=Counter(event.row["class"] for event in vetoed).most_common(),
        channels=rows,
        limits=limits,
        calibrators=sorted({name for scale in scales.values() for name in scale.calibrators}),
        problems=results.problems.most_common(),
        failures=failures,
        running=running,
        earlier=earlier,
        version=__version__,
    )
    path.write_text(printable(page), encoding="utf-8")
