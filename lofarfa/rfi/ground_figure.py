"""Pictures of where emitters are: the ground around the array, and their bearings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.plots.captions import array_text
from lofarfa.plots.figures import COLOUR_MAP, new_figure, save_figure
from lofarfa.plots.sky import azimuth_axes
from lofarfa.rfi.linking import DetectionGroup
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray

_MARK = "#50e0ff"


def _ground(
    axes: Any, array: AntennaArray, emitters: Sequence[DetectionGroup], values: NDArray, axis_m: NDArray
) -> None:
    edge_m = axis_m[-1] + (axis_m[1] - axis_m[0]) / 2
    limits = (-edge_m, edge_m)
    image = axes.imshow(values, origin="lower", extent=limits * 2, cmap=COLOUR_MAP, vmin=0, vmax=1)
    axes.figure.colorbar(image, ax=axes, shrink=0.8, label="match to an emitter's phases")
    axes.plot(*array.enu_m[:, :2].T, ".", color="white", markersize=2)
    turns = np.linspace(0, 2 * np.pi, 60)
    for emitter in emitters:
        if (wave := emitter.wave) is None:
            continue
        if wave.is_near and np.abs(wave.position_m[0]).max() < edge_m:
            place, covariance = wave.position_m
            variances, directions = np.linalg.eigh(covariance)
            ellipse = 3 * (directions * np.sqrt(variances.clip(0))) @ [np.cos(turns), np.sin(turns)]
            axes.plot(*(place[:, None] + ellipse), color=_MARK, linewidth=0.8)
            axes.plot(*place, "o", color=_MARK, fillstyle="none", markersize=11)
        else:
            place = 0.88 * edge_m * frames.enu_direction(wave.azimuth_deg[0], 0)[:2]
            axes.annotate("", place, 0.7 * place, arrowprops={"arrowstyle": "->", "color": _MARK})
        axes.annotate(str(emitter.number), place, (7, 5), textcoords="offset points", color=_MARK)
    axes.set(xlim=limits, ylim=limits, xlabel="east (m)", ylabel="north (m)", title="Ground")


def _bearings(axes: Any, emitters: Sequence[DetectionGroup]) -> None:
    axes.set_title("Azimuth and elevation, as seen from below")
    for emitter in emitters:
        if (wave := emitter.wave) is not None:
            place = np.radians(wave.azimuth_deg[0]), wave.elevation_deg
            size = np.clip(12 + 2.5 * np.log10(emitter.strongest.over_noise), 4, 14)
            axes.plot(*place, "o", color="#ba3655", markersize=size, alpha=0.7)
            axes.annotate(str(emitter.number), place, (6, 4), textcoords="offset points")


def draw_ground(
    path: Path, array: AntennaArray, emitters: Sequence[DetectionGroup], values: NDArray, axis_m: NDArray
) -> None:
    """The ground has east to the right, and the sky to the left. Ellipses are three standard deviations."""
    placed = sum(emitter.wave is not None for emitter in emitters)
    found = f"{placed} of the {len(emitters)} strongest emitters have a bearing"
    figure = new_figure(12, 5.8, constrained=True)
    figure.suptitle(f"{array_text(array)}: {found if emitters else 'no interference'}", parse_math=False)
    _ground(figure.add_subplot(1, 2, 1), array, emitters, values, axis_m)
    _bearings(azimuth_axes(figure, 1, 2, 2), emitters)
    save_figure(figure, path, dpi=150)
