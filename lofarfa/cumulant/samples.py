"""Voltage samples: checking them, walking through them in blocks, and their mean."""

from collections.abc import Iterable, Iterator
from math import isqrt
from typing import Any, Protocol

import numpy as np

from lofarfa.errors import InputError

MAX_SENSORS = 4096
MIN_SAMPLES = 64
N_GROUPS = 4
LONGEST_RUN = 512
PORTION = 4 * LONGEST_RUN
NEEDS_VOLTAGES = (
    "FOOBI needs voltage samples, as visibilities hold second-order statistics only; "
    "use factor analysis (`lofarfa subtract`, `lofarfa.fit_factors`) on visibilities"
)
_BLOCK_VALUES = 2**17


class VoltageSamples(Protocol):
    """(sensors, N) values that can be sliced: an array, a memory map, an HDF5 dataset, a voltage file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def holds_covariances(values: VoltageSamples) -> bool:
    """Whether an array is made of Hermitian matrices: on two of its axes, or flattened along one."""
    shape = values.shape
    layouts: list[tuple[int, ...]] = [
        (a, b) for b in range(len(shape)) for a in range(b) if 1 < shape[a] == shape[b] <= MAX_SENSORS
    ]
    layouts += [(a,) for a, size in enumerate(shape) if 9 <= size <= 512**2 and isqrt(size) ** 2 == size]
    for axes in layouts if 0 not in shape else []:
        # Chance can make one small matrix of coarse integers symmetric, but not every one probed.
        index = tuple(slice(None if a in axes else 8 if size > 8 else 1) for a, size in enumerate(shape))
        n_values = np.prod([len(range(size)[part]) for size, part in zip(shape, index, strict=True)])
        if n_values > MAX_SENSORS**2:
            continue
        side = shape[axes[0]] if len(axes) == 2 else isqrt(shape[axes[0]])
        probe = np.moveaxis(np.asarray(values[index]), axes, range(-len(axes), 0)).reshape(-1, side, side)
        probe = np.nan_to_num(probe.astype(complex), posinf=0, neginf=0)
        upper, lower = np.triu(probe, 1), np.triu(probe.conj().swapaxes(1, 2), 1)
        varied = len(np.unique(upper)) > min(side, 3) or len(shape) == len(axes)
        if varied and np.abs(upper - lower).max() < 1e-4 * np.abs(upper).max():
            return True
    return False


def checked(samples: Any) -> VoltageSamples:
    """`samples` if they can be (sensors, N) voltages; otherwise an error that says what they look like."""
    if not hasattr(samples, "dtype"):
        samples = np.asarray(samples)
    if samples.dtype.kind not in "iufc":
        raise InputError(
            f"samples of type {samples.dtype} are not numbers; give a (sensors, N) array, "
            "or pass a stream of blocks through quadricovariance() to foobi_from_cumulant()"
        )
    if holds_covariances(samples):
        raise InputError(f"these are covariance matrices or visibilities: {NEEDS_VOLTAGES}")
    if len(samples.shape) != 2 or samples.shape[0] == 0:
        raise InputError(f"samples have shape {samples.shape}; give a (sensors, N) array")
    n_sensors, n_samples = samples.shape
    if n_samples < max(n_sensors, MIN_SAMPLES):
        raise InputError(
            f"{n_samples} samples of {n_sensors} sensors are too few; give a (sensors, N) array with N of "
            f"at least {MIN_SAMPLES} and above the number of sensors, transposing it if time comes first"
        )
    if n_sensors > MAX_SENSORS:
        raise InputError(f"{n_sensors} sensors would exhaust memory; give at most {MAX_SENSORS}")
    return samples


def in_double(block: Any) -> np.ndarray:
    """A block as float64 or complex128, without the instants at which a sensor is NaN, infinite or masked."""
    dtype = complex if np.iscomplexobj(block) else float
    block = np.ma.filled(np.asanyarray(block, dtype), np.nan)
    return block if np.isfinite(block.sum()) else block[:, np.isfinite(block).all(axis=0)]


def blocks_of(samples: VoltageSamples) -> Iterator[np.ndarray]:
    """The usable instants of `samples`, a few megabytes at a time."""
    n_sensors, n_samples = samples.shape
    step = max(_BLOCK_VALUES // n_sensors // LONGEST_RUN, 4) * LONGEST_RUN
    for start in range(0, n_samples, step):
        yield in_double(samples[:, start : start + step])


def require_enough(n_usable: int) -> None:
    if n_usable < MIN_SAMPLES:
        raise InputError(
            f"only {n_usable} instants have a finite value for every sensor; "
            f"give at least {MIN_SAMPLES}, and leave out sensors that are flagged throughout"
        )


def mean_of(samples: VoltageSamples) -> tuple[np.ndarray, int]:
    """The (sensors, 1) mean and the number of usable instants."""
    total, count = np.zeros((samples.shape[0], 1)), 0
    for block in blocks_of(samples):
        total, count = total + block.sum(axis=1, keepdims=True), count + block.shape[1]
    require_enough(count)
    return total / count, count


def real_parts(runs: list[np.ndarray]) -> np.ndarray:
    """The instants of all runs: the real parts, over any imaginary ones. BLAS then sees the symmetry."""
    sides = (np.real, np.imag) if np.iscomplexobj(runs[0]) else (np.real,)
    return np.ascontiguousarray(np.block([[side(run) for run in runs] for side in sides]))


def covariance_of(samples: VoltageSamples, mean: np.ndarray, count: int) -> np.ndarray:
    """(sensors, sensors) over so many usable instants."""
    centred = (real_parts([block - mean]) for block in blocks_of(samples))
    moments, size = np.asarray(sum(parts @ parts.T for parts in centred)) / count, len(mean)
    if len(moments) == size:
        return moments
    crossed = moments[size:, :size]
    return moments[:size, :size] + moments[size:, size:] + 1j * (crossed - crossed.T)


def grouped_runs(blocks: Iterable[np.ndarray], n_samples: int | None) -> Iterator[tuple[int, np.ndarray]]:
    """Cut blocks into runs of consecutive instants and deal the runs to `N_GROUPS` groups.

    Differences between the groups measure sampling noise. Runs keep correlated neighbours together. The
    deal follows the digit sum of the run's number, which is balanced and has no period, so every group
    gets its share of a signal that drifts, comes and goes, or pulses.
    """
    length = LONGEST_RUN if n_samples is None else min(LONGEST_RUN, max(n_samples // (8 * N_GROUPS), 1))
    position = 0
    for block in blocks:
        start = 0
        while start < block.shape[1]:
            number, offset = divmod(position, length)
            run = block[:, start : start + length - offset]
            yield sum(map(int, np.base_repr(number, N_GROUPS))) % N_GROUPS, run
            start, position = start + run.shape[1], position + run.shape[1]


def grouped_portions(
    blocks: Iterable[np.ndarray], n_samples: int | None
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """The runs of each group, about `PORTION` instants at a time."""
    waiting: dict[int, list[np.ndarray]] = {}
    for group, run in grouped_runs(blocks, n_samples):
        waiting.setdefault(group, []).append(run)
        if sum(own.shape[1] for own in waiting[group]) >= PORTION:
            yield group, waiting.pop(group)
    yield from waiting.items()


def contrasts(groups: np.ndarray) -> np.ndarray:
    """Three independent draws of the sampling noise in the mean of four estimates: (4, ...) to (3, ...).

    Each is half the difference between the two halves of the record, for one way of halving it.
    """
    return np.tensordot(np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]) / 4, groups, 1)
