"""What tells data apart, and the names of files that follow from it."""

from typing import Any

import numpy as np

from lofarfa.formats.chunk import Chunk
from lofarfa.sky import frames


def sky_key(chunk: Chunk) -> Any:
    """Equal for data of one antenna field or telescope that look the same way, whichever antennas are on."""
    array, centre = chunk.array, chunk.phase_centre
    return array.name, array.antenna_set, None if centre is None else tuple(np.round(centre, 10))


def file_stamp(time_s: float) -> str:
    """Such as 20201111T130707.500."""
    return frames.iso_time(time_s).replace("-", "").replace(":", "")


def safe_name(text: str) -> str:
    """Text from a file's header, fit to be part of a file's name."""
    return "".join(letter if letter.isalnum() else "-" for letter in text)[:40]
