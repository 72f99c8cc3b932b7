"""The figure of a candidate: cut-outs before, during and after, its dynamic spectrum and its light curve."""

from typing import TYPE_CHECKING

import numpy as np

from lofarfa.plots.figures import COLOUR_MAP, FONT_PT, MARK, PAGE_WIDTH_IN, new_figure
from lofarfa.transients.events import Pictures

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH_IN, _HEIGHT_IN = 1.4 * PAGE_WIDTH_IN, 2.1
_DIP_SIGMAS = -3.0


def candidate_figure(pictures: Pictures, has_flux: bool) -> "Figure":
    figure = new_figure(_WIDTH_IN, _HEIGHT_IN)

    def panel(left_in: float, width_in: float, title: str, x_label: str = "", y_label: str = "") -> "Axes":
        axes = figure.add_axes(
            (left_in / _WIDTH_IN, 0.4 / _HEIGHT_IN, width_in / _WIDTH_IN, 1.45 / _HEIGHT_IN)
        )
        axes.set_title(title, fontsize=FONT_PT + 1, pad=3)
        axes.set_xlabel(x_label, fontsize=FONT_PT, labelpad=1)
        axes.set_ylabel(y_label, fontsize=FONT_PT, labelpad=1)
        axes.tick_params(labelsize=FONT_PT, length=2, pad=1)
        axes.locator_params(nbins=4)
        return axes

    half, peak = pictures.half_width_deg, float(np.nanmax(pictures.cut_outs))
    for number, (title, cut_out) in enumerate(
        zip(("Before", "During", "After"), pictures.cut_outs, strict=True)
    ):
        title += "" if np.isfinite(cut_out).any() else " (no data)"
        axes = panel(0.45 + 1.5 * number, 1.45, title, "East (°)", "North (°)" * (number == 0))
        axes.tick_params(labelleft=number == 0)
        axes.set_xticks(np.array([-1, 0, 1]) * float(f"{half / 2:.1g}"))
        extent = half, -half, -half, half
        image = axes.imshow(cut_out, COLOUR_MAP, vmin=_DIP_SIGMAS, vmax=peak, origin="lower", extent=extent)
        axes.plot(
            [0, 0, np.nan, half / 4, half / 2], [half / 4, half / 2, np.nan, 0, 0], color=MARK, linewidth=0.6
        )
    figure.colorbar(image, panel(4.95, 0.07, "")).ax.set_title("SNR", fontsize=FONT_PT)

    axes = panel(5.75, 1.7, "Dynamic spectrum", "Time (s)", "Frequency (MHz)")
    _draw_spectrum(axes, pictures)
    axes = panel(8.05, 1.7, "Light curve", "Time (s)", "Flux (Jy)" if has_flux else "SNR")
    axes.axhline(0, color="0.7", linewidth=0.5)
    low, high = pictures.curve - pictures.curve_error, pictures.curve + pictures.curve_error
    axes.fill_between(pictures.curve_offsets_s, low, high, step="mid", color="C0", alpha=0.3, linewidth=0)
    axes.step(pictures.curve_offsets_s, pictures.curve, where="mid", linewidth=0.8)
    return figure


def _draw_spectrum(axes: "Axes", pictures: Pictures) -> None:
    mhz, offsets_s = pictures.frequencies_hz / 1e6, pictures.offsets_s
    edges = [
        np.concatenate([[axis[0] - step / 2], (axis[1:] + axis[:-1]) / 2, [axis[-1] + step / 2]])
        for axis in (offsets_s, mhz)
        for step in [np.median(np.diff(axis)) if len(axis) > 1 else 0.2]
    ]
    top = max(float(np.nanmax(pictures.spectrum)), -_DIP_SIGMAS)
    axes.pcolormesh(edges[0], edges[1], pictures.spectrum, cmap=COLOUR_MAP, vmin=_DIP_SIGMAS / 2, vmax=top)
    for side in (-1, 1):  # beside the sweep, so as not to hide it
        axes.plot(
            pictures.sweep_s + side * np.ptp(offsets_s) / 10, mhz, color=MARK, linewidth=0.5, linestyle=":"
        )
    axes.set_xlim(edges[0][0], edges[0][-1])
    if len(mhz) == 1:
        axes.set_yticks(mhz.round(2))
