"""UVFITS and uvh5. pyuvdata interprets the metadata; visibilities are then read a few rows at a time.

pyuvdata's own partial reads parse every row's metadata again, which would make the time quadratic.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError, one_line
from lofarfa.formats.baselines import (
    group_times,
    ordered_polarisations,
    refuse_overlaps,
    stokes_scale,
    utc_s,
    with_feed_angles,
)
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.hdf5 import hdf5_names
from lofarfa.formats.metadata import Metadata
from lofarfa.formats.uv_rows import ROW, UVChunk
from lofarfa.formats.uvw import antenna_uvw_m, matching_sign, sample_rows
from lofarfa.settings.common import InputSettings
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.bandwidth import sees_whole_sky, split_window
from lofarfa.sky.block import feeds

_PRODUCTS = {1: "I", -1: "RR", -2: "LL", -3: "RL", -4: "LR", -5: "XX", -6: "YY", -7: "XY", -8: "YX"}
_MOUNTS = {"alt-az": "ALT-AZ", "equatorial": "EQUATORIAL"}
_MAX_UVFITS_BYTES = 2**33  # pyuvdata loads all of a UVFITS file to get at its metadata
_JD_OF_MJD_ZERO = 2400000.5


def is_uvh5(path: Path) -> bool:
    return path.suffix.lower() == ".uvh5" or {"Header", "Data"} <= set(hdf5_names(path) or ())


def is_uvfits(path: Path) -> bool:
    if path.suffix.lower() != ".fits":
        return path.suffix.lower() in (".uvfits", ".uvf")
    with path.open("rb") as file:
        return b"GROUPS  =                    T" in file.read(2880)


@contextmanager
def offline() -> Iterator[None]:
    """Keep Astropy from fetching anything, such as its tables of the Earth's rotation."""
    from astropy.utils import data, iers

    with (
        data.conf.set_temp("allow_internet", False),
        iers.conf.set_temp("auto_download", False),
        iers.conf.set_temp("auto_max_age", None),
        iers.conf.set_temp("iers_degraded_accuracy", "ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _is_truncated(path: Path) -> bool:
    from astropy.io import fits

    with fits.open(path) as file:
        last = file[-1].fileinfo()
    return last["datLoc"] + last["datSpan"] > path.stat().st_size


def _metadata(path: Path, is_fits: bool) -> Any:
    if is_fits and path.stat().st_size > _MAX_UVFITS_BYTES:
        raise InputError(
            f"{path.name} is larger than {_MAX_UVFITS_BYTES // 2**30} GB: split it, or convert it to an MS"
        )
    with offline():
        try:
            from pyuvdata import UVData
        except ImportError:
            raise InputError(f"{path.name} needs pyuvdata: install lofarfa with its extra 'uv'") from None
        try:
            kind = "uvfits" if is_fits else "uvh5"
            return UVData.from_file(
                str(path), file_type=kind, read_data=False, run_check=False, fix_old_proj=False
            )
        except MemoryError:
            raise
        except Exception as error:  # pyuvdata passes on whatever a damaged file causes
            reason = one_line(error)
            if isinstance(error, OSError | EOFError) or (is_fits and _is_truncated(path)):
                raise InputError(f"{path.name} is incomplete or damaged: copy it again ({reason})") from None
            raise InputError(f"pyuvdata cannot read {path.name}: {reason}") from None


def _array(path: Path, uv: Any) -> tuple[AntennaArray, NDArray, NDArray, Metadata]:
    """The antennas that have rows, and each row's two places among them."""
    telescope = uv.telescope
    numbers = np.union1d(uv.ant_1_array, uv.ant_2_array)
    known = {int(number): row for row, number in enumerate(telescope.antenna_numbers)}
    if not set(numbers.tolist()) <= set(known):
        raise InputError(f"{path.name} is damaged: its rows name antennas that it does not list")
    rows = [known[number] for number in numbers.tolist()]
    centre_m = np.array([axis.to_value("m") for axis in telescope.location.geocentric])
    diameters_m = telescope.antenna_diameters
    array = AntennaArray(
        str(telescope.name or path.stem),
        tuple(str(telescope.antenna_names[row]) for row in rows),
        centre_m + telescope.antenna_positions[rows],
        diameter_m=0.0 if diameters_m is None else float(np.nan_to_num(diameters_m[rows]).min()),
    )
    angles_rad = np.full((len(known), 2), np.nan)
    if telescope.feed_array is not None:
        order = feeds([feed.upper() for feed in telescope.feed_array.flat])[:, 0].reshape(len(known), -1)
        np.put_along_axis(angles_rad, order, telescope.feed_angle, axis=1)
    metadata = Metadata(
        telescope=array.name,
        names=tuple(map(str, telescope.antenna_names)),
        itrf_m=centre_m + telescope.antenna_positions,
        mounts=()
        if telescope.mount_type is None
        else tuple(_MOUNTS.get(m, "") for m in telescope.mount_type),
        feed_angles_rad=angles_rad,
    )
    first, second = (np.searchsorted(numbers, own) for own in (uv.ant_1_array, uv.ant_2_array))
    return with_feed_angles(array, angles_rad[rows]), first, second, metadata


def _uvw_sign(
    path: Path, uv: Any, array: AntennaArray, times_s: NDArray, ends: tuple[NDArray, NDArray]
) -> int:
    """The apparent phase centre serves for every kind: fixed, drifting, moving or none."""
    rows = sample_rows(uv.Nblts)
    hour_angle_deg = np.degrees(uv.lst_array[rows] - uv.phase_center_app_ra[rows])
    on_earth = frames.direction(
        uv.telescope.location.lon.deg - hour_angle_deg, np.degrees(uv.phase_center_app_dec[rows])
    )
    centres = np.einsum("ri,rij->rj", on_earth, frames.icrs_to_itrf(times_s[rows]))
    uvw_m = antenna_uvw_m(array, times_s[rows], centres)
    first, second = (uvw_m[np.arange(len(rows)), end[rows]] for end in ends)
    return matching_sign(path, uv.uvw_array[rows], first - second)


def _fixed_centre(path: Path, field: dict[str, Any]) -> NDArray[np.float64]:
    from astropy.coordinates import SkyCoord

    if field["cat_type"] != "sidereal":
        raise InputError(f"{path.name} does not track a fixed position: phase it to one with UVData.phase")
    frame, epoch = field["cat_frame"], field["cat_epoch"]
    equinox = {"equinox": f"{'J' if frame == 'fk5' else 'B'}{epoch}"} if frame[:2] == "fk" and epoch else {}
    with offline():
        centre = SkyCoord(field["cat_lon"], field["cat_lat"], unit="rad", frame=frame, **equinox).icrs
    return frames.direction(centre.ra.deg, centre.dec.deg)


def _intervals_s(path: Path, uv: Any, given_s: float | None) -> NDArray[np.float64]:
    """Each row's integration time. For a UVFITS file with no INTTIM, pyuvdata takes the step in time."""
    is_stated = uv.integration_time is not None and (uv.integration_time > 0).any()
    if given_s and is_stated and is_uvfits(path):
        from astropy.io import fits

        is_stated = "INTTIM" in fits.getheader(path)["PTYPE*"].values()
    if is_stated:
        stated = uv.integration_time > 0
        return np.where(stated, uv.integration_time, np.median(uv.integration_time[stated]))
    if not given_s:
        raise InputError(f"{path.name} does not give its integration time: give --integration")
    return np.full(uv.Nblts, given_s)


def open_uv(path: Path, settings: InputSettings) -> list[Chunk]:
    """The chunks of a UVFITS or uvh5 file. An all-sky array's fields are joined, as in an MS."""
    is_fits = is_uvfits(path)
    uv = _metadata(path, is_fits)
    if uv.flex_spw_polarization_array is not None:
        raise InputError(f"{path.name} has a polarisation per window: undo that with UVData.remove_flex_pol")
    correlations = tuple(_PRODUCTS.get(int(code), "?") for code in uv.polarization_array)
    polarisations = ordered_polarisations(path, correlations)
    if not (uv.freq_array > 0).all():
        raise InputError(f"{path.name} has frequencies that are not positive: set them with pyuvdata")
    row_intervals_s = _intervals_s(path, uv, settings.integration)
    array, first, second, metadata = _array(path, uv)
    row_times_s = (uv.time_array - _JD_OF_MJD_ZERO) * 86400
    sign = _uvw_sign(path, uv, array, row_times_s, (first, second))
    fields = uv.phase_center_catalog
    unphased = [number for number, field in fields.items() if field["cat_type"] == "unprojected"]
    whole_sky = sees_whole_sky(array, float(uv.freq_array.mean())) or len(unphased) == len(fields)
    w_m = np.where(np.isin(uv.phase_center_id_array, unphased), 0, uv.uvw_array[:, 2]) * whole_sky

    chunks: list[Chunk] = []
    for field in [None] if whole_sky else np.unique(uv.phase_center_id_array).tolist():
        numbers = np.flatnonzero((uv.phase_center_id_array == field) | whole_sky)
        intervals_s = row_intervals_s[numbers]
        integration_s = float(np.median(intervals_s))
        times_s, slot = group_times(row_times_s[numbers], integration_s)
        refuse_overlaps(path, times_s, intervals_s, "UVData.upsample_in_time")
        rows = np.empty(len(numbers), ROW)
        rows["slot"], rows["number"] = slot, numbers
        rows["first"], rows["second"], rows["w_m"] = first[numbers], second[numbers], w_m[numbers]
        rows = rows[np.argsort(slot, kind="stable")]
        changes = np.flatnonzero(np.diff(uv.flex_spw_id_array)) + 1
        for window in np.split(np.arange(uv.Nfreqs), changes):
            width_hz = float(np.abs(uv.channel_width[window]).mean())
            for part, per_subband in split_window(array, uv.freq_array[window], width_hz):
                channels = range(window[0] + part.start, window[0] + part.stop)
                chunks.append(
                    UVChunk(
                        path=path,
                        array=array,
                        slots=np.arange(len(times_s)),
                        times_s=utc_s(path, times_s, uv.timesys or ""),
                        integration_s=integration_s,
                        frequencies_hz=uv.freq_array[channels].astype(float),
                        channel_width_hz=width_hz,
                        channels_per_subband=per_subband,
                        polarisations=polarisations,
                        phase_centre=None if field is None else _fixed_centre(path, fields[field]),
                        in_jansky=str(uv.vis_units).lower() == "jy",
                        rows=rows,
                        correlations=correlations,
                        channels=channels,
                        uvw_sign=sign,
                        scale=stokes_scale(uv.pol_convention, polarisations),
                        metadata=metadata,
                        is_fits=is_fits,
                    )
                )
    return chunks
