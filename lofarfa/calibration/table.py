"""The previous table as gains, and the new one as a CalTable that a station accepts."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lofarfa import __version__
from lofarfa.calibration.station import Calibration
from lofarfa.formats.caltable import CalTable, is_caltable, read_caltable, write_caltable
from lofarfa.formats.chunk import Chunk
from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray

_PPS_DELAY = "Calibration.PPSDelay"


def table_name(array: AntennaArray, chunk: Chunk) -> str:
    """As a station wants it. `chunk` is any of the data."""
    return f"CalTable-{array.name[-3:]}-{array.antenna_set}-{_band(chunk.band_mode)}.dat"


def _band(mode: int) -> str:
    """Stations have one low-band table for both filters."""
    return "10_90" if mode < 5 else stations.MODES[mode][0]


def write_table(
    folder: Path,
    array: AntennaArray,
    chunk: Chunk,
    calibration: Calibration,
    start_s: float,
    sources: Sequence[str],
) -> Path:
    """Write all subbands' corrections, with 1 for inputs that have none. `chunk` is any of the data."""
    assert array.rcus is not None
    mode = chunk.band_mode
    corrections = np.ones((stations.N_SUBBANDS, stations.n_rcus(array)), complex)
    gains = calibration.model(stations.subband_frequency_hz(np.arange(stations.N_SUBBANDS), mode))
    corrections[:, array.rcus.T] = 1 / np.where(np.isfinite(gains), gains, 1)
    unsolved = sorted(set(range(corrections.shape[1])) - set(array.rcus.T[np.isfinite(gains[0])].tolist()))
    # Stations number the outer field's modes 1 and 2.
    number = mode if mode >= 5 else {"LBA_OUTER": "1", "LBA_INNER": "3"}.get(array.antenna_set, "1, 3")
    old = read_caltable(chunk.caltable).header if chunk.caltable and is_caltable(chunk.caltable) else {}
    xy_phase = "from the previous table" if calibration.kept_xy_phase else "undetermined"
    header = {
        "Observation.Station": array.name,
        "Observation.Mode": str(number),
        "Observation.AntennaSet": array.antenna_set,
        "Observation.Band": _band(mode),
        "Observation.Source": ", ".join(name.replace(" ", "") for name in sources),
        "Observation.Date": f"{frames.to_datetime(start_s):%Y%m%d%H%M}",
        "Calibration.Version": "0",
        "Calibration.Name": f"lofarfa {__version__}",
        "Calibration.Date": time.strftime("%Y%m%d", time.gmtime()),
        _PPS_DELAY: old.get(_PPS_DELAY, "[]"),
        "Comment": f"X-Y phase {xy_phase}; unsolved RCUs: {' '.join(map(str, unsolved)) or 'none'}",
    }
    path = folder / table_name(array, chunk)
    write_caltable(path, CalTable(corrections, header))
    return path
