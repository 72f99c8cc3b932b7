"""The measurement model, run forward: R = G (Σₛ Eₛ Bₛ Eₛᴴ ⊗ aₛ aₛᴴ + diffuse sky) Gᴴ, in Jy.

For each source, a is its wavefront, E the element beam and B its brightness. An unpolarised source of 1 Jy
at the zenith gives XX = YY = 1. The 2p × 2p matrix has all X inputs before all Y. The same numbers as
*products* are (polarisation, antenna, antenna), as in a `Block`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from threading import get_ident

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.factor.stacks import diagonal
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.beam import element_beam
from lofarfa.sky.block import feeds
from lofarfa.sky.fourier import BaselineTransform
from lofarfa.sky.galaxy import GALAXY, DiffuseSky
from lofarfa.sky.mask import distances_m

POLARISATIONS = ("XX", "YY", "XY", "YX")
#: I, Q, U and V as matrices on north and east, by the IAU's convention.
_STOKES = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, 1j], [-1j, 0]]])


def stokes_to_brightness(stokes: ArrayLike) -> NDArray[np.complex128]:
    """(..., 2, 2) [[I + Q, U + iV], [U − iV, I − Q]] of (..., 4) I, Q, U and V."""
    return np.einsum("...s,sij->...ij", np.asarray(stokes), _STOKES)


def brightness_to_stokes(brightness: ArrayLike) -> NDArray[np.float64]:
    """The inverse of `stokes_to_brightness`."""
    return np.einsum("...ij,sji->...s", np.asarray(brightness), _STOKES).real / 2


@dataclass(frozen=True, eq=False)
class PointSources:
    """Point sources as an array with perfect gains sees them, at one time and frequency.

    Attributes
    ----------
    directions_enu : (source, 3)
    wavefronts : (antenna, source) a, of unit modulus
    jones : (source, 2, 2) E, zero below the horizon
    brightness_jy : (source, 2, 2) B
    """

    directions_enu: NDArray[np.float64]
    wavefronts: NDArray[np.complex128]
    jones: NDArray[np.complex128]
    brightness_jy: NDArray[np.complex128]

    def __getitem__(self, chosen: slice | Sequence[int] | NDArray) -> "PointSources":
        """Some of the sources."""
        return PointSources(
            self.directions_enu[chosen],
            self.wavefronts[:, chosen],
            self.jones[chosen],
            self.brightness_jy[chosen],
        )

    @cached_property
    def coherencies(self) -> NDArray[np.complex128]:
        """(source, feed, feed) E B Eᴴ: what each source adds to one antenna's own XX, XY, YX and YY."""
        return self.jones @ self.brightness_jy @ self.jones.conj().mT

    @property
    def apparent_jy(self) -> NDArray[np.float64]:
        """(source, feed) XX and YY. Their mean is the apparent Stokes I."""
        return np.diagonal(self.coherencies, axis1=1, axis2=2).real

    @property
    def signatures(self) -> NDArray[np.complex128]:
        """(source, 2p, 2) E ⊗ a: all inputs' response to a unit field along north, and along east."""
        outer = self.jones[:, :, None, :] * self.wavefronts.T[:, None, :, None]
        return outer.reshape(len(outer), 2 * len(self.wavefronts), 2)

    @property
    def loadings(self) -> NDArray[np.complex128]:
        """(2p, 2 × source) L, with L Lᴴ the 2p × 2p matrix. Source s has columns 2s and 2s + 1."""
        powers, states = np.linalg.eigh(self.brightness_jy)
        columns = self.signatures @ (states * np.sqrt(np.maximum(powers, 0))[:, None, :])
        return columns.transpose(1, 0, 2).reshape(2 * len(self.wavefronts), -1)

    def products(self, polarisations: Sequence[str] = POLARISATIONS) -> NDArray[np.complex128]:
        """(polarisation, antenna, antenna) of all the sources together."""
        rows, columns = feeds(polarisations).T
        return (self.wavefronts * self.coherencies[:, rows, columns].T[:, None]) @ self.wavefronts.conj().T

    def matrix(self) -> NDArray[np.complex128]:
        """The same as a 2p × 2p matrix."""
        return points_matrix(self.wavefronts, self.coherencies)


def points_matrix(wavefronts: NDArray, coherencies: NDArray) -> NDArray[np.complex128]:
    """(..., 2p, 2p) of sources with (..., p, source) wavefronts and (..., source, feed, feed) coherencies."""
    *stack, count, n_sources = wavefronts.shape
    left = np.moveaxis(coherencies, -3, -1)[..., None, :, :] * wavefronts[..., None, :, None, :]
    return (left.reshape(*stack, 4 * count, n_sources) @ wavefronts.conj().mT).reshape(*stack, 2 * count, -1)


def predict_points(
    array: AntennaArray, frequency_hz: float, directions_enu: ArrayLike, stokes_jy: ArrayLike = (1, 0, 0, 0)
) -> PointSources:
    """Sources toward (source, 3) directions, with I, Q, U and V that broadcast to (source, 4)."""
    directions = np.asarray(directions_enu, float).reshape(-1, 3)
    return PointSources(
        directions,
        frames.steering(array.enu_m, frequency_hz, directions),
        element_beam(array, directions, frequency_hz),
        stokes_to_brightness(np.broadcast_to(stokes_jy, (len(directions), 4))),
    )


def predict_sources(
    array: AntennaArray,
    time_s: float,
    frequency_hz: float,
    sources: Sequence[catalogue.Source] = catalogue.SOURCES,
) -> PointSources:
    """Catalogue sources, in the order given. Those that are down, or of unknown flux, add nothing."""
    directions = np.reshape([source.direction(time_s) for source in sources], (-1, 3))
    stokes = [
        source.flux_jy(frequency_hz, time_s) * np.array([1, *source.polarisation]) for source in sources
    ]
    return predict_points(
        array, frequency_hz, directions @ array.icrs_to_enu(time_s).T, np.reshape(stokes, (-1, 4))
    )


@lru_cache(maxsize=2)
def _short_baselines(
    positions: bytes, per_metre: tuple[float, ...], wavelengths: float, n_sums: int, tolerance: float, _: int
) -> tuple[NDArray, NDArray, NDArray, BaselineTransform | None]:
    """Each one's frequency and antennas, and the transform to them all, which serves one thread."""
    positions_m, scales = np.frombuffer(positions).reshape(-1, 3), np.array(per_metre)
    lengths_m = distances_m(positions_m)
    first, second = np.nonzero(lengths_m * scales.min() <= wavelengths)
    first, second = first[first < second], second[first < second]
    channel, pair = np.nonzero(lengths_m[first, second] * scales[:, None] <= wavelengths)
    first, second = first[pair], second[pair]
    uvw = (positions_m[first] - positions_m[second]).T * scales[channel]
    return channel, first, second, BaselineTransform(uvw, n_sums, tolerance) if len(pair) else None


def predict_diffuse(
    array: AntennaArray,
    time_s: float,
    frequency_hz: ArrayLike,
    sky: DiffuseSky = GALAXY,
    *,
    polarisations: Sequence[str] = POLARISATIONS,
    wavelengths: float = np.inf,
    tolerance: float = 1e-4,
) -> NDArray[np.complex64]:
    """(..., polarisation, antenna, antenna) of diffuse emission, with zero on baselines over `wavelengths`.

    The cost grows with the square of that length, up to the sky's own `longest_wavelengths`. Several
    (...) frequencies share the emission and the beam of their mean, and cost little more than one.
    """
    per_metre, hz = np.ravel(frequency_hz) / frames.SPEED_OF_LIGHT, float(np.mean(frequency_hz))  # type: ignore[arg-type]
    wavelengths = min(wavelengths, sky.longest_wavelengths, distances_m(array.enu_m).max() * per_metre.max())
    directions, fluxes_jy = sky.pixels(hz, wavelengths)
    directions = directions @ array.icrs_to_enu(time_s).T
    up = directions[:, 2] > 0
    jones = element_beam(array, directions[up], hz)

    # Below its diagonal, XY is the conjugate of YX above it. So either hand takes both.
    wanted = [(row, column) for row, column in feeds(polarisations).tolist()]
    hands = sorted({*wanted, *(pair[::-1] for pair in wanted)})
    rows, columns = np.transpose(hands)
    coherencies = fluxes_jy[up] * np.vecdot(jones[:, columns], jones[:, rows]).T
    own, mirrored = ([hands.index(pair[::way]) for pair in wanted] for way in (1, -1))
    matrices = np.zeros((len(per_metre), len(wanted), len(array), len(array)), np.complex64)
    diagonal(matrices)[...] = coherencies.sum(axis=1)[own, None]
    channel, first, second, transform = _short_baselines(
        array.enu_m.tobytes(), tuple(per_metre), wavelengths, len(hands), tolerance, get_ident()
    )
    if transform:
        transform.look_at(directions[up].T)
        visibilities = transform.forward(coherencies)
        matrices[channel, :, first, second] = visibilities[own].T
        matrices[channel, :, second, first] = visibilities[mirrored].conj().T
    return matrices.reshape(*np.shape(frequency_hz), *matrices.shape[1:])


def predict(
    array: AntennaArray,
    time_s: float,
    frequency_hz: float,
    sources: Sequence[catalogue.Source] = catalogue.SOURCES,
    diffuse: DiffuseSky | None = GALAXY,
    gains: NDArray | None = None,
) -> NDArray[np.complex128]:
    """The 2p × 2p matrix of the sources and the diffuse sky, through (feed, antenna) gains."""
    matrix = predict_sources(array, time_s, frequency_hz, sources).matrix()
    if diffuse is not None:
        matrix += products_to_matrix(predict_diffuse(array, time_s, frequency_hz, diffuse))
    return matrix if gains is None else matrix * np.outer(gains, np.conj(gains))


def products_to_matrix(products: NDArray) -> NDArray:
    """(..., 2p, 2p) of (..., 4, p, p) in the order XX, YY, XY, YX."""
    xx, yy, xy, yx = np.moveaxis(products, -3, 0)
    return np.block([[xx, xy], [yx, yy]])


def matrix_to_products(matrix: NDArray, out: NDArray | None = None) -> NDArray:
    """The inverse of `products_to_matrix`."""
    x, y = slice(matrix.shape[-1] // 2), slice(matrix.shape[-1] // 2, None)
    return np.stack([matrix[..., x, x], matrix[..., y, y], matrix[..., x, y], matrix[..., y, x]], -3, out)
