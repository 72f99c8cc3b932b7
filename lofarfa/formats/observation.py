"""`lofarfa.Observation`: covariance matrices in memory, which the verbs take in place of a file."""

import copy
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.names import safe_name
from lofarfa.formats.plain_array import array_chunks, check_values, find_layout
from lofarfa.formats.positions import PositionTable
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray

_EARLIEST_S, _LATEST_S = 3e9, 9e9  # 1953 and 2144, in MJD seconds


def _in_unit(values: Any, unit: str) -> Any:
    """Plain numbers as they are, and an Astropy quantity in that unit."""
    return values.to_value(unit) if hasattr(values, "to_value") else values


def _time_s(time: Any) -> float:
    if isinstance(time, str | datetime | np.datetime64):
        return frames.parse_time(time.isoformat() if isinstance(time, datetime) else str(time).strip())
    if not _EARLIEST_S < float(time) < _LATEST_S:
        raise InputError(
            f"the time {time} is not MJD in seconds: give that, ISO text, datetimes or an astropy Time "
            "(Unix times: Time(times, format='unix'))"
        )
    return float(time)


def _times_s(times: Any) -> NDArray[np.float64]:
    if hasattr(times, "utc"):  # an astropy Time
        times = times.utc.to_datetime(timezone=UTC)
    return np.array([_time_s(time) for time in np.ravel(times)])


def _site_text(site: Any) -> str | None:
    if site is None or isinstance(site, str):
        return site
    if hasattr(site, "geodetic"):  # an astropy EarthLocation
        site = site.lat.deg, site.lon.deg, site.height.to_value("m")
    numbers = np.ravel([_in_unit(part, unit) for part, unit in zip(site, ("deg", "deg", "m"), strict=False)])
    if len(site) not in (2, 3) or abs(numbers[0]) > 90:
        raise InputError(f"the site {site} is not (latitude, longitude, height) in degrees and metres")
    latitude, longitude, height = (*numbers.tolist(), 0.0)[:3]
    return f"{abs(latitude):.9f}{'NS'[latitude < 0]},{abs(longitude):.9f}{'EW'[longitude < 0]},{height:.3f}"


def _array(
    positions_m: Any, site: Any, name: str, names: Sequence[str] | None, azimuths_deg: tuple[float, float]
) -> AntennaArray:
    if isinstance(positions_m, AntennaArray):
        return positions_m
    xyz_m = np.asarray(_in_unit(positions_m, "m"), float)
    if xyz_m.ndim != 2 or xyz_m.shape[1] not in (2, 3) or not np.isfinite(xyz_m).all():
        raise InputError(f"positions of shape {xyz_m.shape} are not finite rows of east, north and up")
    if len(np.unique(xyz_m, axis=0)) < len(xyz_m):
        raise InputError("two antennas have the same position: give one for each antenna, not for each input")
    table = PositionTable(np.pad(xyz_m, ((0, 0), (0, 3 - xyz_m.shape[1]))))
    if site is None and not table.is_geocentric:
        raise InputError("positions east, north and up need their origin: give the site, as '52.91N,6.87E'")
    count = len(table.xyz_m)
    names = [f"{name}{number:03d}" for number in range(count)] if names is None else list(map(str, names))
    if not len(names) == len(set(names)) == count:
        raise InputError(f"antenna_names must be {count} different names, one for each position")
    return AntennaArray(name, tuple(names), table.itrf_m(_site_text(site)), feed_azimuths_deg=azimuths_deg)


def _axes(leading: tuple[int, ...], n_times: int, n_frequencies: int, n_products: int) -> tuple[int, ...]:
    """The numbers of times, frequencies and products. Axes of length one may be left out."""
    axes = n_times, n_frequencies, n_products or (leading[2] if len(leading) == 3 else 1)
    if [size for size in leading if size > 1] != [size for size in axes if size > 1]:
        raise InputError(
            f"the covariance is a stack of shape {leading}, with {n_times} times and {n_frequencies} "
            "frequencies: give one of each for its axes, which are (time, frequency, product)"
        )
    return axes


class Observation:
    """Covariance matrices R[i, j] = E[x_i x_j*] of an array that sees the whole sky, with no phasing.

    Every verb on visibilities takes one, or several, as its inputs. The matrices are never changed.

    Parameters
    ----------
    covariance : (time, frequency, input, input) complex; axes of length one may be left out
        There is an input for each antenna, or two: X, Y, X, Y, ... Or a third axis holds the products,
        as in (time, frequency, product, antenna, antenna). Zeros, NaN and masked values are missing.
        One triangle is enough.
    positions_m : (antenna, 3) east, north and up from the site, or ITRF; or a `lofarfa.station_array`,
        whose two inputs for each antenna are in the order of its RCUs
    site : "52.91N,6.87E,50", (latitude, longitude, height), or an EarthLocation. None for ITRF positions
    times : the middle of each integration: ISO text or datetimes (UTC unless they have a time zone),
        an astropy Time, or MJD in seconds
    frequencies_hz : the middle of each channel
    integration_s, channel_width_hz : they set the thermal noise. By default the least step between the
        times, or 1 s, and 195 kHz, or the least step between the frequencies if that is smaller
    polarisations : the products, such as "YY" or ("XX", "XY", "YX", "YY"). By default XX, then YY
    calibrated : whether the gains are taken out already. If not, `image` solves for them first
    name : of the array, and of the .npy file that `subtract` writes
    antenna_names : for tables, and for `exclude`
    feed_azimuths_deg : where the X and Y dipoles point, from north through east
    """

    def __init__(
        self,
        covariance: ArrayLike,
        positions_m: ArrayLike | AntennaArray,
        site: Any,
        times: Any,
        frequencies_hz: ArrayLike,
        *,
        integration_s: float | None = None,
        channel_width_hz: float | None = None,
        polarisations: str | Sequence[str] = (),
        calibrated: bool = False,
        name: str = "observation",
        antenna_names: Sequence[str] | None = None,
        feed_azimuths_deg: tuple[float, float] = (90.0, 0.0),
    ) -> None:
        products = (
            polarisations.replace(",", " ").split() if isinstance(polarisations, str) else polarisations
        )
        try:
            self.covariance = np.asarray(_in_unit(covariance, ""))
            self.array = _array(positions_m, site, name, antenna_names, feed_azimuths_deg)
            self.times_s = _times_s(times)
            self.frequencies_hz = np.ravel(_in_unit(frequencies_hz, "Hz")).astype(float)
            sizes = (_in_unit(integration_s, "s"), _in_unit(channel_width_hz, "Hz"))
            self._sizes = [None if size is None else float(size) for size in sizes]
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} cannot be made of these arguments: {error}") from None
        check_values(self.covariance, "the covariance")
        if np.ma.is_masked(covariance):
            self.covariance = np.ma.filled(covariance, np.nan)
        if not all(size is None or 0 < size < np.inf for size in self._sizes):
            raise InputError("integration_s and channel_width_hz must be positive")
        *leading, side, _ = self.covariance.shape
        axes = _axes(tuple(leading), len(self.times_s), len(self.frequencies_hz), len(products))
        stored = self.covariance.reshape(*axes, side, side)
        self._layout = find_layout(stored, self.array, [name.upper() for name in products], "the covariance")
        self.calibrated, self.path = calibrated, Path(f"{safe_name(name)}.npy")
        self.chunks()  # which refuses times and frequencies that cannot be

    def __repr__(self) -> str:
        return f"<Observation {self.path.stem} of shape {self.covariance.shape}, in memory>"

    def chunks(self) -> list[Chunk]:
        fields = {"path": self.path, "held": self.covariance, "calibrated": self.calibrated}
        integration_s, width_hz = self._sizes
        times_s, frequencies_hz = self.times_s, self.frequencies_hz
        return array_chunks(
            self._layout, self.array, times_s, frequencies_hz, integration_s, width_hz, **fields
        )

    def replaced(self, **attributes: Any) -> "Observation":
        """A copy with another `path`, or another `covariance` of the same shape."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def checksum(self) -> int:
        """Of all that it holds, so that a run can tell whether it has seen these data before."""
        array, layout = self.array, self._layout
        facts = array.name, array.antenna_names, array.feed_azimuths_deg, layout.shape, layout.products
        total = zlib.crc32(repr((facts, self._sizes, self.calibrated)).encode())
        for part in (array.itrf_m, self.times_s, self.frequencies_hz, *self.covariance.reshape(layout.shape)):
            total = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, total)
        return total
