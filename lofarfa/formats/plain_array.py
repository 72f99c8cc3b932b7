"""Plain arrays of covariance matrices, in memory or in a .npy file, in our sign convention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk, Subtract
from lofarfa.formats.samples import both_parts
from lofarfa.formats.square import flat_index
from lofarfa.sky import stations
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.bandwidth import split_window
from lofarfa.sky.model_visibilities import ModelVisibilities

_ALL_PRODUCTS = ("XX", "YY", "XY", "YX")
_PROBES, _PROBED_ANTENNAS = (
    9,
    64,
)  # matrices, and how much of each, that are looked at to see what an array holds
_LOWEST_HZ, _HIGHEST_HZ = 1e5, 1e11


@dataclass(frozen=True, eq=False)
class Layout:
    """Where the products lie in an array.

    Attributes
    ----------
    shape : the array's, as (time, channel, plane, input, input)
    products : one for each plane; or none, if the one plane holds both feeds of every antenna
    inputs : (antenna, feed) their rows in such a plane
    """

    shape: tuple[int, ...]
    products: tuple[str, ...]
    inputs: NDArray[np.intp]

    @property
    def polarisations(self) -> tuple[str, ...]:
        return tuple(name for name in _ALL_PRODUCTS if name in (self.products or _ALL_PRODUCTS))

    def index(self, polarisations: Sequence[str], antennas: slice = np.s_[:]) -> NDArray[np.intp]:
        """(polarisation, antenna, antenna) where each element is in a flattened (plane, input, input)."""
        side = self.shape[-1]
        if not self.products:
            return flat_index(self.inputs[antennas], side, tuple(polarisations))
        planes, own = (
            np.array([self.products.index(name) for name in polarisations]),
            np.arange(side)[antennas],
        )
        return (planes[:, None, None] * side + own[:, None]) * side + own

    def mirror(self, polarisations: Sequence[str], antennas: slice = np.s_[:]) -> NDArray[np.intp]:
        """As `index`, where the conjugate of each element is."""
        return self.index([name[::-1] for name in polarisations], antennas).swapaxes(1, 2)


def _is_there(values: NDArray) -> NDArray[np.bool_]:
    parts = np.ascontiguousarray(values).view(values.real.dtype)
    return both_parts(np.isfinite(parts)) & ~both_parts(parts == 0)


def _is_mirrored(matrices: NDArray, mirrors: NDArray) -> bool:
    """Whether most values that have a mirror image are its conjugate, to well within any rounding."""
    mirrors = mirrors.conj()
    both = _is_there(matrices) & _is_there(mirrors)
    return bool(np.isclose(matrices[both], mirrors[both], rtol=1e-2, atol=0).sum() >= 0.9 * both.sum())


def _probes(stored: NDArray) -> list[NDArray]:
    """Some (plane, input, input) from all over (time, channel, plane, input, input)."""
    places = np.unique(np.linspace(0, stored.shape[0] * stored.shape[1] - 1, _PROBES).astype(int))
    return [stored[np.unravel_index(place, stored.shape[:2])] for place in places]


def _products(probes: list[NDArray], given: Sequence[str], name: str) -> tuple[str, ...]:
    """Four planes come in two usual orders. Only a parallel hand has a real diagonal, which tells which."""
    count, products = len(probes[0]), tuple(given)
    if not products and count == 4:
        diagonal = np.nan_to_num([np.diagonal(probe, axis1=-2, axis2=-1) for probe in probes])
        imaginary = np.abs(diagonal.imag).sum(axis=(0, 2))
        if imaginary[1] == imaginary[3]:
            raise InputError(f"{name} does not show the order of its four products: give its polarisations")
        products = _ALL_PRODUCTS if imaginary[1] < imaginary[3] else ("XX", "XY", "YX", "YY")
    products = products or ("XX", "YY")[:count]
    if len(products) != count or sorted(products) not in (
        ["XX"],
        ["YY"],
        ["XX", "YY"],
        sorted(_ALL_PRODUCTS),
    ):
        raise InputError(
            f"{name} has {count} products on its polarisation axis, taken as {' '.join(products)}: "
            "they must be XX, YY, both, or those with XY and YX"
        )
    return products


def find_layout(stored: NDArray, array: AntennaArray, products: Sequence[str], name: str) -> Layout:
    """Of (time, channel, plane, input, input) values. What cannot be covariances of the array is refused."""
    side, count, probes = stored.shape[-1], len(array), _probes(stored)
    inputs = np.arange(2 * count).reshape(-1, 2) if array.rcus is None else array.rcus
    if side == 2 * count and stored.shape[2] == 1 and not products:
        layout = Layout(stored.shape, (), inputs)
    elif side == count:
        layout = Layout(stored.shape, _products(probes, products, name), inputs)
    else:
        raise InputError(
            f"{name} has matrices of {side} inputs, and there are {count} antennas: give a position for each "
            "antenna, and either a row for each or, with no polarisation named, rows X, Y, X, Y, ..."
        )
    some = np.s_[:: -(-count // _PROBED_ANTENNAS)]
    values, mirrors = (
        np.array([probe.flat[index] for probe in probes])
        for index in (layout.index(layout.polarisations, some), layout.mirror(layout.polarisations, some))
    )
    if not _is_mirrored(values, mirrors):
        raise InputError(f"{name} is not Hermitian, so it holds no covariances: check the order of its axes")
    return layout


def check_values(stored: NDArray, name: str) -> None:
    if stored.ndim < 2 or stored.shape[-1] != stored.shape[-2] or not stored.size:
        raise InputError(
            f"{name} has shape {stored.shape}, but its last two axes must be those of square matrices "
            "(voltages go to `lofarfa unmix`)"
        )
    if stored.dtype.kind != "c":
        raise InputError(f"{name} holds {stored.dtype} values, but covariances are complex")


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrayChunk(Chunk):
    """Zeros and NaN are missing, and are taken from across the diagonal if they are there.

    Attributes
    ----------
    channels : where each is in the array, as `slots` says of the times
    held : the array as its owner shaped it, if it is in memory and not in the file `path`
    """

    layout: Layout
    channels: range
    held: NDArray | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A worker is sent only the chunk's own part of an array in memory."""
        if self.held is None:
            return vars(self)
        part = self._stored()
        own = {"slots": np.arange(len(self)), "channels": range(part.shape[1])}
        return vars(self) | own | {"held": part, "layout": replace(self.layout, shape=part.shape)}

    def cut_channels(self, start: int, stop: int, per_subband: int) -> Self:
        return replace(super().cut_channels(start, stop, per_subband), channels=self.channels[start:stop])

    def _stored(self) -> NDArray:
        """(time, channel, plane, input, input)."""
        whole = np.load(self.path, mmap_mode="r") if self.held is None else self.held
        is_run = (np.diff(self.slots) == 1).all()
        times = slice(self.slots[0], self.slots[-1] + 1) if is_run else self.slots
        return whole.reshape(self.layout.shape)[times, self.channels.start : self.channels.stop]

    def _read(self, polarisations: tuple[str, ...], merged: int) -> tuple[NDArray, NDArray, NDArray]:
        stored = np.asarray(self._stored()).reshape(len(self), len(self.channels), -1)
        kind = np.result_type(stored.dtype.type, "c8")
        covariance = stored.take(self.layout.index(polarisations), axis=-1, mode="wrap").astype(
            kind, copy=False
        )
        shape = (len(self), -1, merged, *covariance.shape[2:])
        if (there := _is_there(covariance)).all():
            mean = covariance if merged == 1 else covariance.reshape(shape).mean(axis=2)
            return mean, np.full((*mean.shape[:2], 1, 1, 1), merged, np.float32), np.ones(())
        mirrors = stored.take(self.layout.mirror(polarisations), axis=-1, mode="wrap")
        np.conjugate(mirrors, out=covariance, where=~there)
        np.copyto(covariance, 0, where=~(there := _is_there(covariance)))
        counts = there.reshape(shape).sum(axis=2, dtype=np.float32)
        with np.errstate(invalid="ignore", divide="ignore"):
            covariance = covariance.reshape(shape).sum(axis=2) * (1 / counts.astype(covariance.real.dtype))
        return covariance, counts, there.any(axis=(2, 3, 4)).reshape(shape[:3]).mean(axis=2)

    def copy_to(self, target: Path) -> None:
        """A .npy file of the same shape and type."""
        if self.held is None:
            super().copy_to(target)
        else:
            with target.open("wb") as file:
                np.save(file, self.held)

    @contextmanager
    def changed_copy(self, target: Path) -> Iterator[Subtract]:
        """What is flagged becomes NaN."""
        copy = np.load(target, mmap_mode="r+")
        stored = copy.reshape(self.layout.shape)  # a view, since only axes of length one are added

        def subtract(unit: ArrayChunk, change: ModelVisibilities) -> None:
            index, has_flags = unit.layout.index(unit.polarisations), change.has_flags
            for time in np.flatnonzero(change.touched.any(axis=1)):
                place = unit.slots[time], slice(unit.channels.start, unit.channels.stop)
                flat = np.array(stored[place]).reshape(len(unit.channels), -1)
                values = flat[:, index]
                there = _is_there(values)
                values -= there * change.matrices(time, unit.polarisations)
                if has_flags[time].any():
                    values[there & change.flags(time, unit.polarisations)] = np.nan
                flat[:, index] = values
                stored[place] = flat.reshape(-1, *stored.shape[2:])

        yield subtract
        copy.flush()


def array_chunks(
    layout: Layout,
    array: AntennaArray,
    times_s: NDArray,
    frequencies_hz: NDArray,
    integration_s: float | None,
    width_hz: float | None,
    **fields: Any,
) -> list[Chunk]:
    """By default an integration fills the least step of time, or 1 s, and a channel is a LOFAR subband wide.

    It is narrower if the frequencies are closer than that. `fields` are the other ones of `ArrayChunk`.
    """
    name, order = fields["path"].name, np.argsort(times_s, kind="stable")
    steps_s, steps_hz = np.diff(times_s[order]), np.abs(np.diff(frequencies_hz))
    if not ((frequencies_hz >= _LOWEST_HZ) & (frequencies_hz <= _HIGHEST_HZ)).all():
        raise InputError(f"{name} has frequencies outside 0.1 MHz to 100 GHz: check their unit")
    if not steps_s.all() or len(np.unique(frequencies_hz)) < len(frequencies_hz):
        raise InputError(f"{name} has two matrices for one time and frequency: give each its own")
    width_hz = width_hz or float(steps_hz.min(initial=stations.subband_width_hz(3)))
    return [
        ArrayChunk(
            array=array,
            slots=order,
            times_s=times_s[order],
            integration_s=integration_s or (float(steps_s.min()) if len(steps_s) else 1.0),
            frequencies_hz=frequencies_hz[channels],
            channel_width_hz=width_hz,
            channels_per_subband=per_subband,
            polarisations=layout.polarisations,
            layout=layout,
            channels=channels,
            **fields,
        )
        for channels, per_subband in split_window(array, frequencies_hz, width_hz)
    ]
