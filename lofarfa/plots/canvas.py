"""Colours and type for sky pictures.

These are drawn with Pillow: importing Matplotlib alone takes longer than the whole main job.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFont

N_SHADES = 250
#: Palette entries after the shades.
PAPER, INK, MARK = N_SHADES, N_SHADES + 1, N_SHADES + 2
_RAMP = "000004 1f0c48 550f6d 88226a ba3655 e35933 f98c0a f9c932 fcffa4"  # lightness rises evenly
_DPI = 300


@cache
def palette() -> NDArray[np.uint8]:
    """(entry, 3) the shades from dark to bright, then the paper, the ink and the marks on the sky."""
    ramp = np.array([list(bytes.fromhex(colour)) for colour in _RAMP.split()])
    steps = np.linspace(0, len(ramp) - 1, N_SHADES)
    shades = np.stack([np.interp(steps, np.arange(len(ramp)), channel) for channel in ramp.T], axis=1)
    return np.concatenate([shades, [(255, 255, 255), (25, 25, 25), (200, 245, 255)]]).round().astype(np.uint8)


def colour(entry: int) -> tuple[int, ...]:
    return tuple(palette()[entry].tolist())


def to_shades(values: NDArray, limits: tuple[float, float]) -> NDArray[np.uint8]:
    """Palette entries of an image whose row 0 is south, with north up. NaN becomes paper."""
    low, high = limits
    scaled = (values[::-1] - np.float32(low)) * np.float32(N_SHADES / ((high - low) or 1))
    np.clip(scaled, 0, N_SHADES - 1, out=scaled)
    scaled[np.isnan(scaled)] = PAPER
    return scaled.astype(np.uint8)


def colour_limits(values: NDArray) -> tuple[float, float]:
    """From just above the darkest pixels to the brightest."""
    step = max(1, len(values) // 128)
    sample = np.sort(values[::step, ::step], axis=None)
    sample = sample[np.isfinite(sample)]
    return float(sample[len(sample) // 200]), float(np.nanmax(values))


@cache
def font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, which comes with Matplotlib."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    path = Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / name
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def save_png(page: Image.Image, target: Path | BinaryIO) -> None:
    page.save(target, "PNG", compress_level=1, dpi=(_DPI, _DPI))
