"""The figures of `--light-curve`: each source against time and frequency, and its dynamic spectrum."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.chunk import Chunk
from lofarfa.imaging.rows import Row
from lofarfa.plots.captions import array_text
from lofarfa.plots.figures import COLOUR_MAP, FONT_PT, PAGE_WIDTH_IN, new_figure, save_figure
from lofarfa.sky import catalogue, frames

LIGHT_CURVE_FIGURES = ("light_curves", "dynamic_spectra")
_MOST_SOURCES, _MOST_TIMES, _MOST_FREQUENCIES = 8, 400, 128
_ROW_IN = 1.5
_STYLES = {True: {"color": "#1f5fa8"}, False: {"color": "#999999", "markerfacecolor": "white"}}


def _bin_edges(values: Iterable[NDArray], most: int) -> NDArray:
    """Between groups of equally many distinct values."""
    distinct = np.unique(np.concatenate(list(values)))
    step = -(-len(distinct) // most)
    return (distinct[step::step] + distinct[step - 1 : -1 : step]) / 2


class LightCurves:
    """Means of the rows of the first few sources, in bins of time and frequency.

    `sums` (kind, source, time, frequency, quantity) has the count, and the sums of the value, its error, the
    time and the frequency. The kinds are fluxes that are ok, fluxes with a flag, and the image's values.
    """

    def __init__(self, chunks: Sequence[Chunk], sources: Sequence[catalogue.Source]) -> None:
        self.sources = list(sources[:_MOST_SOURCES])
        self.title = ", ".join(dict.fromkeys(array_text(chunk.array) for chunk in chunks))
        self.edges_s = _bin_edges((chunk.times_s for chunk in chunks), _MOST_TIMES)
        self.edges_hz = _bin_edges((chunk.subband_frequencies_hz for chunk in chunks), _MOST_FREQUENCIES)
        self.sums = np.zeros((3, len(self.sources), len(self.edges_s) + 1, len(self.edges_hz) + 1, 5))

    def add(self, rows: Iterable[Row]) -> None:
        numbers = {source.name: number for number, source in enumerate(self.sources)}
        for row in rows:
            if row["source"] in numbers and "before" in row:
                time_s, hz = frames.parse_time(row["time"]), row["frequency"]
                kind = 2 if "flux" not in row else int(row["flag"] != "ok")
                place = (
                    kind,
                    numbers[row["source"]],
                    self.edges_s.searchsorted(time_s),
                    self.edges_hz.searchsorted(hz),
                )
                self.sums[place] += 1, row.get("flux", row["before"]), row.get("flux_error", 0), time_s, hz

    def draw(self, folder: Path, suffix: str) -> None:
        """Once, of the sources that rose. Dynamic spectra need several times and several subbands."""
        from matplotlib import rc_context

        kinds, label = (self.sums[:2], "flux (Jy)") if self.sums[:2].any() else (self.sums[2:], "image value")
        risen = np.flatnonzero(kinds[..., 0].sum(axis=(0, 2, 3)))
        if not len(risen):
            return
        kinds, self.sources = kinds[:, risen], [self.sources[number] for number in risen]
        filled: NDArray = kinds[..., 0].sum(axis=(0, 1)) > 0
        with rc_context({"font.size": FONT_PT - 1, "date.converter": "concise", "axes.linewidth": 0.5}):
            save_figure(self._curves(kinds, label, filled), folder / f"{LIGHT_CURVE_FIGURES[0]}.{suffix}")
            if min(filled.any(axis=0).sum(), filled.any(axis=1).sum()) > 1:
                sums = kinds.sum(axis=0)[:, filled.any(axis=1)][:, :, filled.any(axis=0)]
                save_figure(self._dynamic_spectra(sums, label), folder / f"{LIGHT_CURVE_FIGURES[1]}.{suffix}")

    def _rows_of_axes(self, n_columns: int, title: str) -> tuple[Any, Any]:
        figure = new_figure(PAGE_WIDTH_IN, 0.6 + _ROW_IN * len(self.sources), title, constrained=True)
        grid: Any = figure.subplots(len(self.sources), n_columns, sharex="col", squeeze=False)
        for axes, source in zip(grid[:, 0], self.sources, strict=True):
            axes.set_title(source.name, loc="left", fontsize=FONT_PT, parse_math=False)
        grid[-1, 0].set_xlabel("UTC")
        return figure, grid

    def _curves(self, kinds: NDArray, label: str, filled: NDArray) -> Any:
        """Errors are not reduced by the averaging, since confusion and the scale's error are common."""
        has_band, flagged = filled.any(axis=0).sum() > 1, "   (grey: flagged)" * bool(kinds[1:].any())
        figure, grid = self._rows_of_axes(1 + has_band, self.title + flagged)
        for number, (row, source) in enumerate(zip(grid, self.sources, strict=True)):
            for kind, sums in enumerate(kinds[:, number]):
                style = {"fmt": "o", "markersize": 2, "linewidth": 0.4, **_STYLES[kind == 0]}
                values, errors, times_s, _ = _means(sums.sum(axis=1))
                row[0].errorbar([frames.to_datetime(time_s) for time_s in times_s], values, errors, **style)
                if has_band:
                    values, errors, _, hz = _means(sums.sum(axis=0))
                    row[1].errorbar(hz / 1e6, values, errors, **style)
            row[0].set_ylabel(label)
            if has_band and len(kinds) > 1 and source.spectrum and not source.variable:
                _, _, times_s, hz = _means(kinds[:, number].sum(axis=(0, 1)))
                row[1].plot(
                    hz / 1e6, list(map(source.flux_jy, hz, times_s)), "k--", linewidth=0.6, label="published"
                )
                row[1].legend(frameon=False)
        if has_band:
            grid[-1, 1].set_xlabel("frequency (MHz)")
        return figure

    def _dynamic_spectra(self, sums: NDArray, label: str) -> Any:
        figure, grid = self._rows_of_axes(1, self.title)
        times = [frames.to_datetime(time_s) for time_s in _means(sums.sum(axis=(0, 2)))[2]]
        mhz = _means(sums.sum(axis=(0, 1)))[3] / 1e6
        for (axes,), own in zip(grid, sums, strict=True):
            values = own[..., 1] / np.where(own[..., 0], own[..., 0], np.nan)
            mesh = axes.pcolormesh(times, mhz, values.T, cmap=COLOUR_MAP, shading="nearest", rasterized=True)
            figure.colorbar(mesh, ax=axes, label=label, pad=0.01)
            axes.set_ylabel("frequency (MHz)")
        return figure


def _means(sums: NDArray) -> NDArray:
    """(4, bin) the value, error, time and frequency of the (bin, quantity) sums that hold rows."""
    filled = sums[sums[:, 0] > 0]
    return (filled[:, 1:] / filled[:, :1]).T
