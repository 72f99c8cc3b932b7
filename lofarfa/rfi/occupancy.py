"""summary.png of `subtract`: the worst moment's sky, over a chart of when and where anything was removed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from lofarfa.plots.canvas import INK, N_SHADES, PAPER, colour, colour_limits, font, palette, save_png
from lofarfa.plots.panels import Panel, draw_panels, sky_labels, sky_title
from lofarfa.sky import catalogue, frames
from lofarfa.sky.imager import sky_image
from lofarfa.sky.model_visibilities import Snapshot

_WIDTH, _LEFT, _TOP, _PLOT = 2100, 170, 80, (1560, 400)
_RANGE_DB = (-35, 10)
_CLEAN, _KEPT, _FLAGGED = (222, 226, 230), (70, 170, 230), (0, 150, 90)
_SKY_PIXELS = 256


def _bin_starts(values: Sequence[NDArray], most: int) -> NDArray:
    distinct = np.unique(np.concatenate(values))
    return distinct[:: -(-len(distinct) // most)]


class Occupancy:
    """What happened in bins of time and frequency, which skip the gaps in the data."""

    def __init__(self, times_s: Sequence[NDArray], frequencies_hz: Sequence[NDArray]) -> None:
        self.times_s, self.frequencies_hz = _bin_starts(times_s, 390), _bin_starts(frequencies_hz, 130)
        shape = len(self.frequencies_hz), len(self.times_s)
        self.seen, self.kept, self.flagged = np.zeros((3, *shape), bool)
        self.removed = np.zeros(shape)

    def place(self, time_s: NDArray | float, frequency_hz: NDArray | float) -> tuple[NDArray, NDArray]:
        """An index into the arrays above."""
        rows = np.searchsorted(self.frequencies_hz, np.add(frequency_hz, 1), side="right")
        columns = np.searchsorted(self.times_s, np.add(time_s, 1e-4), side="right")
        return (rows - 1).clip(0), (columns - 1).clip(0)


def _chart(occupancy: Occupancy, title: str) -> Image.Image:
    page = Image.new("RGB", (_WIDTH, _TOP + _PLOT[1] + 110), colour(PAPER))
    draw, ink, (low, high) = ImageDraw.Draw(page), colour(INK), _RANGE_DB
    colours = np.where(occupancy.seen[..., None], _CLEAN, colour(PAPER))
    colours[occupancy.kept] = _KEPT
    hit = occupancy.removed > 0
    shares = (10 * np.log10(occupancy.removed[hit]) - low) / (high - low)
    ramp = palette()[40 : N_SHADES - 20]
    colours[hit] = ramp[(shares.clip(0, 1) * (len(ramp) - 1)).astype(int)]
    colours[occupancy.flagged] = _FLAGGED
    page.paste(
        Image.fromarray(colours[::-1].astype(np.uint8)).resize(_PLOT, Image.Resampling.NEAREST), (_LEFT, _TOP)
    )
    right, bottom = _LEFT + _PLOT[0], _TOP + _PLOT[1]
    draw.rectangle((_LEFT, _TOP, right, bottom), outline=ink, width=2)
    draw.text((_LEFT + _PLOT[0] // 2, 25), title, ink, font(28), "ma")
    times_s, frequencies_hz = occupancy.times_s, occupancy.frequencies_hz
    for number in np.unique(np.linspace(0, len(times_s) - 1, 7).astype(int)):
        x = _LEFT + (number + 0.5) * _PLOT[0] / len(times_s)
        draw.line((x, bottom, x, bottom + 8), ink, 2)
        draw.text((x, bottom + 12), frames.iso_time(times_s[number])[11:19], ink, font(22), "ma")
    days = " to ".join(dict.fromkeys(frames.iso_time(time_s)[:10] for time_s in times_s[[0, -1]]))
    draw.text((_LEFT + _PLOT[0] // 2, bottom + 52), f"UTC, {days}", ink, font(24), "ma")
    for number in np.unique(np.linspace(0, len(frequencies_hz) - 1, 6).astype(int)):
        y = bottom - (number + 0.5) * _PLOT[1] / len(frequencies_hz)
        draw.line((_LEFT - 8, y, _LEFT, y), ink, 2)
        draw.text((_LEFT - 14, y), f"{frequencies_hz[number] / 1e6:.2f}", ink, font(22), "rm")
    draw.text((_LEFT - 14, _TOP - 34), "MHz", ink, font(24), "rm")
    left = right + 40
    page.paste(Image.fromarray(ramp[::-1, None]).resize((30, 220)), (left, _TOP))
    for y, text in ((8, f"+{high} dB"), (110, "removed, over noise"), (212, f"−{-low} dB")):
        draw.text((left + 44, _TOP + y), text, ink, font(22), "lm")
    for number, (shade, text) in enumerate(
        ((_CLEAN, "clean"), (_KEPT, "a burst was kept"), (_FLAGGED, "flagged"))
    ):
        y = _TOP + 265 + 50 * number
        draw.rectangle((left, y, left + 30, y + 30), shade)
        draw.text((left + 44, y + 15), text, ink, font(22), "lm")
    return page


def _skies(moment: Snapshot) -> Image.Image:
    array = moment.array
    present = np.where(moment.matrices[0] != 0, moment.matrices, np.nan)
    before, after = sky_image(present, array.enu_m, moment.frequency_hz, _SKY_PIXELS)
    places = catalogue.directions_enu(array, moment.time_s)
    up = {source.name: enu for source, enu in zip(catalogue.SOURCES, places, strict=True) if enu[2] > 0}
    labels = sky_labels(up, _SKY_PIXELS)
    limits = colour_limits(before)
    panels = [
        Panel("Data", before, labels),
        Panel("Removed", before - after, labels, limits),
        Panel("Cleaned", after, labels),
    ]
    title = sky_title(array, moment.frequency_hz, moment.time_s)
    title += "" if moment.calibrated else "   (gains unknown)"
    return draw_panels(title, panels, "of the noise per beam")


def draw_cleaning(path: Path, occupancy: Occupancy, worst: Snapshot | None, title: str) -> None:
    parts = [*([_skies(worst)] if worst and worst.matrices[0].any() else []), _chart(occupancy, title)]
    page = Image.new("RGB", (_WIDTH, sum(part.height for part in parts)))
    page.paste(parts[0])
    page.paste(parts[-1], (0, page.height - parts[-1].height))
    save_png(page, path)
