"""A LOFAR station's AntennaField.conf: for each field, an ITRF centre and the antennas' offsets from it."""

import re

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError


def is_antenna_field(text: str) -> bool:
    return re.search(r"^[ \t]*[LH]BA\s+[\d(][^\n\[]{0,20}\[", text, re.MULTILINE) is not None


def field_positions(text: str, field: str, file_name: str) -> NDArray[np.float64]:
    """(antenna, 3) ITRF metres of the field LBA or HBA.

    A shape is written as `96 x 2 x 3`, or since 2015 as `(0,95) x (0,1) x (0,2)`.
    """
    block = r"([\d(][^\[\]]{0,40})\[([^\[\]]*)\]"
    found = re.search(rf"^[ \t]*{field}\s+{block}\s*{block}", re.sub(r"#.*", "", text), re.MULTILINE)
    try:
        if not found:
            raise ValueError
        last, count = re.findall(r"\(0, ?(\d+)\)|(\d+)", found[3])[0]
        centre = np.array(found[2].split(), float).reshape(3)
        offsets = np.array(found[4].split(), float).reshape(int(count or int(last) + 1), 2, 3).mean(axis=1)
    except (ValueError, IndexError):
        raise InputError(
            f"{file_name} has no whole {field} field: copy the station's AntennaField.conf again"
        ) from None
    # PL611 pads its 48 tiles to 96 with zeros.
    padded = len(offsets) > 48 and not offsets[48:].any()
    return centre + (offsets[:48] if padded else offsets)
