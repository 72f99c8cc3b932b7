"""H5parm, the solution format of DP3 and LoSoTo.

It holds gains, not corrections, and they are those of a Measurement Set's DATA: V_ij = g_i g_j* × the sky.
Where DATA is the conjugate of our covariance, as in LOFAR's MSs, the file holds the conjugates of our gains.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.hdf5 import NewHDF5
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.block import feeds

_AXES = ("time", "freq", "ant", "pol")
_CONJUGATED = "lofarfa_conjugated"  # an attribute of the solution set
_XY_PHASE_ERROR = "lofarfa_xy_phase_error_deg"  # another, where the gains hold the X–Y phase
#: For each kind of table that is a phase, DP3's radians of its values at frequencies in Hz.
_PHASES: dict[str, Callable[[NDArray, NDArray], NDArray]] = {
    "phase": lambda radians, _: radians,
    "clock": lambda seconds, hz: 2 * np.pi * seconds * hz,
    "tec": lambda tec_units, hz: -8.44797245e9 * tec_units / hz,
}
_CHUNK_VALUES = 2**12
_NEAR = 0.02  # of the frequency: gains from further away than this, and than their own spacing, are refused


class H5parmWriter(NewHDF5):
    """Writes amplitude000, phase000 and error000 piece by piece. What is never written is flagged.

    `listed` are the positions, by name, of antennas to include even if they are not in the array: DP3 wants
    every row of an MS's ANTENNA table.
    """

    def __init__(
        self,
        path: Path,
        array: AntennaArray,
        polarisations: Sequence[str],
        times_s: NDArray,
        frequencies_hz: NDArray,
        *,
        conjugated: bool,
        listed: Mapping[str, NDArray] | None = None,
        xy_phase_error_deg: float | None = None,
    ) -> None:
        super().__init__(path, rdcc_nbytes=2**17)
        self.feeds, self.conjugated = feeds(polarisations)[:, 0], conjugated
        solutions = self.file.create_group("sol000")
        solutions.attrs["h5parm_version"], solutions.attrs[_CONJUGATED] = (
            np.bytes_("1.0"),
            np.int8(conjugated),
        )
        if xy_phase_error_deg is not None:
            solutions.attrs[_XY_PHASE_ERROR] = xy_phase_error_deg
        antennas = {**(listed or {}), **dict(zip(array.antenna_names, array.itrf_m, strict=True))}
        numbers = {name: number for number, name in enumerate(antennas)}
        self.places, self.n_listed = [numbers[name] for name in array.antenna_names], len(antennas)
        names = np.array([name.encode() + b"\0" for name in antennas])
        solutions["antenna"] = np.array(
            list(zip(names, antennas.values(), strict=True)),
            [("name", f"S{max(16, names.itemsize)}"), ("position", "f4", 3)],
        )
        zenith = array.icrs_to_enu(times_s.mean())[2]
        pointing = np.arctan2(zenith[1], zenith[0]), np.arcsin(zenith[2])
        solutions["source"] = np.array([(b"POINTING", pointing)], [("name", "S128"), ("dir", "f4", 2)])
        axes = dict(zip(_AXES, (times_s, frequencies_hz, names, np.array(polarisations, "S3")), strict=True))
        shape = tuple(len(axis) for axis in axes.values())
        room = max(1, _CHUNK_VALUES // (shape[2] * shape[3]))
        chunks = (min(shape[0], max(1, room // shape[1])), min(shape[1], room), *shape[2:])
        self.datasets = {}
        for kind in ("amplitude", "phase", "error"):
            group = solutions.create_group(f"{kind}000")
            group.attrs["TITLE"] = np.bytes_(kind)
            group.update(axes)
            for name, fill in (("val", np.nan), ("weight", 0)):
                self.datasets[kind, name] = group.create_dataset(
                    name, shape, "f4", chunks=chunks, fillvalue=fill
                )
                self.datasets[kind, name].attrs["AXES"] = np.bytes_(",".join(_AXES))

    def _as_listed(self, values: NDArray) -> NDArray:
        listed = np.full((*values.shape[:-2], self.n_listed, len(self.feeds)), np.nan, values.dtype)
        listed[..., self.places, :] = values[..., self.feeds, :].swapaxes(-1, -2)
        return listed

    def write(self, place: tuple[Any, Any], gains: NDArray, errors: NDArray) -> None:
        """(..., feed, antenna) gains, NaN where flagged, at a time and frequency: an index and a slice."""
        gains, errors = (self._as_listed(values) for values in (gains, errors))
        solved = np.isfinite(gains)
        phases = np.angle(gains.conj() if self.conjugated else gains)
        for kind, values in (("amplitude", np.abs(gains)), ("phase", phases), ("error", errors)):
            self.datasets[kind, "val"][place] = np.where(solved, values, np.nan).astype("f4", order="C")
            self.datasets[kind, "weight"][place] = solved.astype("f4", order="C")
        self.check()


@dataclass(frozen=True, eq=False)
class _Table:
    """The axes of one group of solutions."""

    name: str
    kind: str
    axes: dict[str, NDArray]
    conjugated: bool | None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError) as error:
        raise InputError(f"{path.name} is no H5parm, or is damaged: {error}") from None


def _text(value: Any) -> str:
    return np.asarray(value, "S").item().decode()


def _solution_set(path: Path, file: Any) -> Any:
    if len(file) != 1:
        raise InputError(
            f"{path.name} must hold one solution set, not {', '.join(file) or 'none'}: "
            "give an H5parm, and take one set out with LoSoTo's H5parm_collector"
        )
    return file[next(iter(file))]


@lru_cache(maxsize=4)
def _tables(path: Path, _modified: int) -> tuple[_Table, ...]:
    """The gains are the product of all the tables, so none may be passed over."""
    tables: list[_Table] = []
    with _opened(path) as file:
        solutions = _solution_set(path, file)
        conjugated = bool(solutions.attrs[_CONJUGATED]) if _CONJUGATED in solutions.attrs else None
        for name, group in solutions.items() if hasattr(solutions, "items") else ():
            if not (hasattr(group, "items") and "val" in group):
                continue
            kind = re.sub(r"^(common)?scalar|\d+$", "", _text(group.attrs.get("TITLE", name)).lower())
            if kind == "error":
                continue
            if kind != "amplitude" and kind not in _PHASES:
                raise InputError(
                    f"{path.name} has the table {name}, but only amplitude, phase, clock and tec apply: "
                    "apply the file with DP3, or remove that table"
                )
            if twin := next((table.name for table in tables if table.kind == kind), None):
                raise InputError(
                    f"{path.name} has two {kind} tables, {Path(twin).name} and {name}: remove one"
                )
            axes = {axis: group[axis][()] for axis in _text(group["val"].attrs["AXES"]).split(",")}
            tables.append(_Table(group.name, kind, axes, conjugated))
    if not tables:
        raise InputError(f"{path.name} holds no amplitude, phase, clock or tec: give an H5parm of gains")
    for table in tables:
        extra = [name for name, axis in table.axes.items() if name not in _AXES and len(axis) != 1]
        if extra or "ant" not in table.axes or len(table.axes.get("pol", ())) > 2:
            raise InputError(
                f"{path.name}: {Path(table.name).name} must hold one scalar or diagonal gain per antenna, "
                "in one direction"
            )
    return tuple(tables)


def _nearest(axis: NDArray, wanted: NDArray) -> NDArray[np.intp]:
    order = np.argsort(axis)
    return order[np.searchsorted((axis[order][1:] + axis[order][:-1]) / 2, wanted)]


def _places(
    path: Path, table: _Table, names: Sequence[str], times_s: NDArray, frequencies_hz: NDArray
) -> dict[str, NDArray]:
    """Along each of the four axes, where the wanted values are; −1 for antennas and feeds that it lacks."""
    axes = {"time": times_s[:1], "freq": frequencies_hz[:1]} | table.axes
    known = {_text(name): place for place, name in enumerate(axes["ant"])}
    hands = {int(feeds([_text(name)])[0, 0]): place for place, name in enumerate(axes.get("pol", ["X"]))}
    places = {
        "time": _nearest(axes["time"], times_s),
        "freq": _nearest(axes["freq"], frequencies_hz),
        "ant": np.array([known.get(name, -1) for name in names]),
        "pol": np.array([hands.get(feed, -1) if "pol" in axes else 0 for feed in (0, 1)]),
    }
    if (places["ant"] < 0).all():
        raise InputError(
            f"{path.name} is for other antennas: it has {next(iter(known))}, the data have {names[0]}"
        )
    spacing_hz = np.median(np.abs(np.diff(axes["freq"]))) if len(axes["freq"]) > 1 else 0
    far = np.abs(axes["freq"][places["freq"]] - frequencies_hz) > np.maximum(
        spacing_hz, _NEAR * frequencies_hz
    )
    if "freq" in table.axes and table.kind in ("amplitude", "phase") and far.any():
        raise InputError(
            f"{path.name} has no gains near {frequencies_hz[far][0] / 1e6:.2f} MHz: "
            "calibrate that subband too, or give a CalTable"
        )
    return places


def _pick(dataset: Any, stored: Sequence[str], places: dict[str, NDArray]) -> NDArray:
    """(time, freq, ant, pol). Only the span of times and frequencies that is needed is read."""
    first = {name: max(0, int(places[name].min())) for name in _AXES}
    spans = [slice(first[n], max(0, places[n].max()) + 1) if n in places else 0 for n in stored]
    order = [name for name in stored if name in places]
    order += [name for name in _AXES if name not in order]
    values = dataset[tuple(spans)]
    values = values.reshape(values.shape + (1,) * (4 - values.ndim)).transpose(
        [order.index(n) for n in _AXES]
    )
    return values[np.ix_(*((places[name] - first[name]).clip(0) for name in _AXES))]


@lru_cache(maxsize=4)
def _xy_phase_error_deg(path: Path, _modified: int) -> float | None:
    with _opened(path) as file:
        error_deg = _solution_set(path, file).attrs.get(_XY_PHASE_ERROR)
    return None if error_deg is None else float(error_deg)


def xy_phase_error_deg(path: Path) -> float | None:
    """That of the X–Y phase in the gains; None unless they hold one."""
    return _xy_phase_error_deg(path, path.stat().st_mtime_ns)


def read_gains(
    path: Path, names: Sequence[str], times_s: NDArray, frequencies_hz: NDArray, *, conjugated: bool
) -> NDArray[np.complex128]:
    """(time, frequency, feed, antenna) our gains from the nearest solutions; NaN where flagged or absent.

    `conjugated` says whether the data's stored form is the conjugate of our covariance. It decides the sign
    of files from other programs; ours record their own.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such H5parm")
    gains = np.ones((len(times_s), len(frequencies_hz), len(names), 2), complex)
    tables = _tables(path, path.stat().st_mtime_ns)
    with _opened(path) as file:
        for table in tables:
            places = _places(path, table, names, times_s, frequencies_hz)
            values, weights = (
                _pick(file[table.name][name], list(table.axes), places) for name in ("val", "weight")
            )
            if table.kind in _PHASES:
                sign = -1 if (conjugated if table.conjugated is None else table.conjugated) else 1
                values = np.exp(1j * sign * _PHASES[table.kind](values, frequencies_hz[:, None, None]))
            gains *= np.where(
                (weights > 0) & (places["ant"][:, None] >= 0) & (places["pol"] >= 0), values, np.nan
            )
    return gains.swapaxes(-1, -2)
