"""Starting and saving Matplotlib figures, without pyplot and so without global state or a display.

Matplotlib is imported on first use, so that a run without figures does not pay for it.
"""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: What a step that draws should list in its `imports`.
PLOT_MODULES = ("matplotlib.figure", "matplotlib.backends.backend_agg", "lofarfa.plots.shading")
COLOUR_MAP = "inferno"
#: For marks and names on top of `COLOUR_MAP`.
MARK = "#c8f5ff"
PAGE_WIDTH_IN = 7.0  # two columns of a journal
FONT_PT = 7.0
_DPI = 300
_DATES = {"pdf": "CreationDate", "svg": "Date"}  # the metadata that would differ from run to run
_TITLE_MARGIN_IN = 0.06
_LETTER_WIDTH = 0.66  # of bold DejaVu Sans, in units of its size


def new_figure(width_in: float, height_in: float, title: str = "", *, constrained: bool = False) -> "Figure":
    """A figure on the Agg canvas. The title is shown as it is, and shrinks to fit.

    `constrained` lays out the axes automatically, which doubles the time to draw them.
    """
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure((width_in, height_in), _DPI, layout="constrained" if constrained else None)
    FigureCanvasAgg(figure)
    if title:
        size = min(FONT_PT + 1, 72 * width_in / (_LETTER_WIDTH * len(title)))
        place = None if constrained else 1 - _TITLE_MARGIN_IN / height_in
        figure.suptitle(title, y=place, fontsize=size, fontweight="bold", parse_math=False)
    return figure


def save_figure(figure: "Figure", target: Path | BinaryIO, dpi: int = _DPI) -> None:
    """Write PNG, or the PDF or SVG that a path's suffix asks for. The same figure gives the same bytes."""
    from matplotlib import rc_context
    from PIL import Image

    kind = target.suffix[1:] if isinstance(target, Path) else "png"
    if kind == "png":  # without the alpha channel of `savefig`, which takes a quarter of the time to pack
        canvas: Any = figure.canvas
        figure.set_dpi(dpi)
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        image.save(target, kind, dpi=(dpi, dpi), compress_level=1)
        return
    with rc_context({"svg.hashsalt": "lofarfa", "savefig.bbox": None}):
        figure.savefig(target, format=kind, dpi=dpi, metadata={_DATES[kind]: None})


def png_base64(figure: "Figure", dpi: int = _DPI) -> str:
    """The figure as a page embeds it."""
    save_figure(figure, stream := io.BytesIO(), dpi)
    return base64.b64encode(stream.getvalue()).decode()
