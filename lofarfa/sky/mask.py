"""Masks of the short baselines, on which diffuse emission counts as noise."""

from bisect import bisect_left
from functools import lru_cache
from math import floor

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.factor.identify import max_factors
from lofarfa.factor.stacks import diagonal
from lofarfa.sky.frames import SPEED_OF_LIGHT

DEFAULT_WAVELENGTHS = 4.0
_LEAST_UNMASKED = 1 / 3  # of all baselines
_ROOM_FOR_FACTORS = 4  # where the order is not given


def baseline_mask(
    positions_m: ArrayLike, frequency_hz: ArrayLike, wavelengths: float = DEFAULT_WAVELENGTHS
) -> NDArray:
    """True on the diagonal, and on baselines shorter than so many wavelengths.

    Parameters
    ----------
    positions_m : (p, 3)
        In any Cartesian frame.
    frequency_hz : (...) float

    Returns
    -------
    (..., p, p) bool

    Examples
    --------
    >>> baseline_mask([[0, 0, 0], [10, 0, 0], [50, 0, 0]], 60e6).astype(int)
    array([[1, 1, 0],
           [1, 1, 0],
           [0, 0, 1]])
    """
    return _shorter(baseline_wavelengths(positions_m, frequency_hz), wavelengths)


def choose_mask(
    positions_m: ArrayLike,
    frequency_hz: float,
    wavelengths: float | None = None,
    n_factors: int | None = None,
    present: NDArray | None = None,
) -> tuple[NDArray, float]:
    """A mask with which the factors can be found, and its length in wavelengths.

    Parameters
    ----------
    positions_m : (p, 3)
    frequency_hz : float
    wavelengths : float, optional
        By default 4, shortened in quarters of a wavelength until a third of the baselines are left.
        If some antenna is then short of partners, each keeps its five longest baselines unmasked.
    n_factors : int, optional
        The order to be fitted, if it is fixed.
    present : (p, p) bool, optional
        The measured baselines. Antennas with none, or very few, do not count: the fit leaves them out.

    Raises
    ------
    InputError
        If a given length leaves too few baselines. The message names the longest that does not.
    """
    lengths = baseline_wavelengths(positions_m, frequency_hz)
    usable = np.ones(lengths.shape, bool) if present is None else present.astype(bool)
    diagonal(usable)[...] = False
    counts = _partners(usable)
    if (alive := counts > counts.max() / 4).all():
        measured = lengths.copy()
    else:
        measured, usable = (values[alive][:, alive] for values in (lengths, usable))
        counts = _partners(usable)
    measured[~usable] = -1
    most = max_factors(counts)
    if wavelengths is not None:
        mask, wanted = _shorter(lengths, wavelengths), 1 if n_factors is None else n_factors
        # Where even no mask would do, the length is not at fault, and the fit says what is.
        if most >= wanted > (allowed := max_factors(_partners(measured >= wavelengths))):
            raise InputError(
                f"a mask of {wavelengths:g} wavelengths at {frequency_hz / 1e6:.1f} MHz leaves baselines for "
                f"{allowed} factors, not {wanted}; use at most {_longest(measured, wanted):g} wavelengths"
            )
        return mask, float(wavelengths)
    if not most:
        return _shorter(lengths, DEFAULT_WAVELENGTHS), DEFAULT_WAVELENGTHS
    wanted = min(_ROOM_FOR_FACTORS, (most + 1) // 2) if n_factors is None else min(n_factors, most)
    # The antennas in the middle of a compact field would otherwise force a much shorter mask on all.
    rank = min(max(wanted, _ROOM_FOR_FACTORS) + 1, len(measured) - 1)
    length, spared = DEFAULT_WAVELENGTHS, None
    while True:
        partners = _partners(long := measured >= length)
        enough = partners.sum() >= _LEAST_UNMASKED * counts.sum()
        if (sparing := partners.min() < rank) and (enough or not length):
            if spared is None:
                spared = (measured >= np.sort(measured, axis=1)[:, -rank, None]) & usable
                spared |= spared.T
            partners = _partners(long | spared)
        if not length or (enough and max_factors(partners) >= wanted):
            break
        length -= 0.25
    mask = _shorter(lengths, length)
    if sparing and spared is not None:
        mask[np.ix_(alive, alive)] &= ~spared
    return mask, length


def _partners(chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
    return chosen.view(np.uint8).sum(axis=1, dtype=np.uint16).astype(np.intp)  # thrice as fast as in int64


def baseline_wavelengths(positions_m: ArrayLike, frequency_hz: ArrayLike) -> NDArray:
    """(..., p, p) baseline lengths in wavelengths."""
    positions, frequency = np.asarray(positions_m, float), np.asarray(frequency_hz, float)
    if positions.ndim != 2 or positions.shape[1] not in (2, 3) or not positions.size:
        raise InputError(f"the antenna positions have shape {positions.shape}; give (antennas, 3), in metres")
    if not np.all((frequency > 0) & (frequency < np.inf)):
        raise InputError("the frequency is not positive and finite; give it in hertz")
    return distances_m(positions) * (frequency[..., None, None] / SPEED_OF_LIGHT)


def distances_m(positions_m: NDArray) -> NDArray[np.float64]:
    """(p, p) between (p, axis) positions. It is kept for the next caller, and so cannot be written to."""
    return _distances_m(np.ascontiguousarray(positions_m.T, float).tobytes(), len(positions_m))


@lru_cache(maxsize=2)
def _distances_m(axes: bytes, count: int) -> NDArray[np.float64]:
    squares, offsets = np.zeros((count, count)), np.empty((count, count))
    for axis in np.frombuffer(axes).reshape(-1, count):
        squares += np.square(np.subtract.outer(axis, axis, out=offsets), out=offsets)
    np.sqrt(squares, out=squares).flags.writeable = False
    return squares


def _shorter(lengths: NDArray, wavelengths: float) -> NDArray:
    if not wavelengths >= 0:
        raise InputError(f"the mask is {wavelengths} wavelengths long; give a length of 0 or more")
    mask = lengths < wavelengths
    diagonal(mask)[...] = True
    return mask


def _longest(measured: NDArray, n_factors: int) -> float:
    """The longest mask that identifies so many factors, rounded down to a hundredth of a wavelength."""
    cuts = np.unique(measured[measured >= 0])
    first_bad = bisect_left(
        cuts, True, key=lambda cut: max_factors((measured >= cut).sum(axis=1)) < n_factors
    )
    return floor(100 * cuts[first_bad - 1]) / 100
