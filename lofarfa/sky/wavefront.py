"""Where a signature comes from: a spherical wave, of which a plane wave is the limit.

A point at n / κ, with n a unit vector, is nearer to the antenna at r than to the array's centre by

    (2 n·r − κ r²) / (1 + √(1 − 2 κ n·r + κ² r²)).

This is smooth through κ = 0, so one fit of (n_east, n_north, κ) serves near and far.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.frames import SPEED_OF_LIGHT, azimuth_elevation, enu_direction, turns_to_phasors
from lofarfa.sky.ground import ground_grid, ground_response
from lofarfa.sky.imager import sky_image
from lofarfa.sky.nufft import pixel_offsets

#: The chance that a signature which is no wave is taken for one.
FALSE_MATCH_PROBABILITY = 1e-3
_NEAR_SIGMAS = 3.5  # a plane wave shows that much curvature once in 4000 fits
_HIGHEST_SIDELOBE = 0.85  # of a station's beam, in power: a better match is on the main lobe
_SETTLED_RAD = 1e-3  # the r.m.s. change of the antennas' phases at which a fit stops
_MOST_STEPS = 30
_SEED_ANTENNAS = 96
#: Gains from the sky err alike in neighbouring antennas, which their scatter cannot show. Positions
#: through self-calibrated gains err by this many times what the scatter implies.
_CORRELATED_ERRORS = 1.7


@dataclass(frozen=True, eq=False)
class Wavefront:
    """A fitted wave.

    Attributes
    ----------
    parameters : (3,) n_east, n_north, and κ in 1/m, which is 0 unless the curvature is significant
    covariance : (3, 3) of those, from the scatter of the phases, which includes the errors of the gains
    match : the share of the signature's power that is in this wave
    significance : −ln of the probability that an arbitrary signature matches some wave as well
    """

    parameters: NDArray[np.float64]
    covariance: NDArray[np.float64]
    match: float
    significance: float

    @property
    def found(self) -> bool:
        """Whether the match is beyond chance."""
        return bool(self.significance > -np.log(FALSE_MATCH_PROBABILITY))

    @property
    def is_near(self) -> bool:
        return bool(self.parameters[2] > 0)

    @property
    def enu(self) -> NDArray[np.float64]:
        return _direction(self.parameters)

    @property
    def elevation_deg(self) -> float:
        return float(azimuth_elevation(self.enu)[1])

    @property
    def azimuth_deg(self) -> tuple[float, float]:
        """With its standard error."""
        east, north = self.parameters[:2]
        slope = np.array([north, -east]) / (east**2 + north**2)
        error = np.degrees(np.sqrt(slope @ self.covariance[:2, :2] @ slope))
        return float(azimuth_elevation(self.enu)[0]), float(min(error, 180))

    @property
    def direction_variance(self) -> float:
        """Of n_east and n_north together."""
        return float(self.covariance[:2, :2].trace())

    @property
    def position_m(self) -> tuple[NDArray, NDArray]:
        """East and north of the array's centre, and their (2, 2) covariance. For a near wave only."""
        curvature = self.parameters[2]
        position = self.parameters[:2] / curvature
        slopes = np.column_stack([np.eye(2), -position]) / curvature
        return position, slopes @ self.covariance @ slopes.T

    def signature(self, array: AntennaArray, frequency_hz: float) -> NDArray[np.complex128]:
        """(antenna,) phases."""
        path_m = _paths(array.enu_m, self.parameters[None])[0][0]
        return np.exp(2j * np.pi * frequency_hz / SPEED_OF_LIGHT * path_m)


def _direction(parameters: NDArray) -> NDArray[np.float64]:
    """(..., 3) east, north and up. What is past the horizon is on it."""
    radius = np.hypot(parameters[..., :1], parameters[..., 1:2])
    up = np.sqrt(np.maximum(1 - radius**2, 0))
    return np.concatenate([parameters[..., :2] / np.maximum(radius, 1), up], axis=-1)


def _paths(enu_m: NDArray, parameters: NDArray) -> tuple[NDArray, NDArray]:
    """(wave, antenna) path differences of (wave, 3) parameters, and their (wave, antenna, 3) slopes."""
    flat, curvature, squares = parameters[:, :2], parameters[:, 2:], np.vecdot(enu_m, enu_m)
    up = np.sqrt(np.maximum(1 - np.vecdot(flat, flat), 0))[:, None]
    along = flat @ enu_m[:, :2].T + up * enu_m[:, 2]
    root = np.sqrt(np.maximum(1 - 2 * curvature * along + curvature**2 * squares, 1e-4))
    path = (2 * along - curvature * squares) / (1 + root)
    slopes = np.empty((*path.shape, 3))
    slopes[..., :2] = enu_m[:, :2] - enu_m[:, 2:] * (flat * ((up > 0) / np.maximum(up, 0.1)))[:, None]
    slopes[..., 2] = (path**2 - squares) / 2
    return path, slopes / root[..., None]


def aperture_wavelengths(enu_m: NDArray, frequency_hz: float) -> float:
    """The array's width."""
    return float(np.ptp(enu_m[:, :2], axis=0).max() * frequency_hz / SPEED_OF_LIGHT)


def _descend(
    rows: NDArray,
    enu_m: NDArray,
    frequency_hz: float,
    starts: NDArray,
    free: int,
    settled_rad: float = _SETTLED_RAD,
) -> list[Wavefront]:
    """Gauss–Newton from (wave, 3) starts toward the most power in (row, antenna) vectors.

    The rows are the feeds of a unit signature, or an orthonormal basis, and each wave may have its own.
    The first `free` parameters move.
    """
    parameters, wavenumber = np.array(starts, float), 2 * np.pi * frequency_hz / SPEED_OF_LIGHT
    for _ in range(_MOST_STEPS):
        path, slopes = _paths(enu_m, parameters)
        undone = np.exp(-1j * wavenumber * path)
        aligned = undone * np.vecmat(np.matvec(rows, undone), rows)
        power = aligned.real.sum(axis=1, keepdims=True) + np.finfo(float).tiny
        share = np.abs(aligned)
        share /= share.sum(axis=1, keepdims=True) + np.finfo(float).tiny
        slopes = wavenumber * (slopes - share[:, None] @ slopes)[..., :free]
        normal = (slopes.mT * share[:, None]) @ slopes
        # Damped, since an array that hardly resolves the wave lets the parameters run away.
        inverse = np.linalg.inv(normal + np.eye(free) * (1e-6 * normal + 1e-2))
        gains = slopes @ inverse
        errors = aligned.imag / power
        step = (errors[:, None] @ gains)[:, 0]
        swing = np.sqrt(np.vecdot(step, (normal @ step[..., None])[..., 0]))
        parameters[:, :free] += step / np.maximum(swing, 1)[:, None]
        if swing.max() < settled_rad:
            break
    # The sandwich estimate, with each antenna's residual enlarged by its pull on the fit.
    leverage = share * (1 + np.vecdot(gains, slopes))
    pulls = gains * (errors / (1 - np.minimum(leverage, 0.9)))[..., None]
    covariance = np.zeros((len(parameters), 3, 3))
    covariance[:, :free, :free] = _CORRELATED_ERRORS**2 * pulls.mT @ pulls + 1e-8 * inverse
    used = np.maximum(rows.any(axis=-2).sum(axis=-1), 1)
    matches = power[:, 0] / used
    # An arbitrary vector has a share m along a given one with probability (1 − m)^(p − 1). The sky has
    # about 2πD² beams to try, and each bends in about D ways.
    width = 1 + aperture_wavelengths(enu_m, frequency_hz)
    significances = (1 - used) * np.log(np.maximum(1 - matches, 1e-12)) - np.log(2 * np.pi * width**free)
    return [
        Wavefront(*wave)
        for wave in zip(parameters, covariance, matches.tolist(), significances.tolist(), strict=True)
    ]


def wave_matches(basis: NDArray, vectors: NDArray) -> NDArray[np.float64]:
    """The share of each of (antenna, wave) steering vectors that lies in an orthonormal basis."""
    return (np.abs(basis.conj().T @ vectors) ** 2).sum(axis=0) / len(vectors)


def nearest_plane_waves(
    basis: NDArray, enu_m: NDArray, frequency_hz: float, enu: NDArray, settled_rad: float = _SETTLED_RAD
) -> list[Wavefront]:
    """For each of (source, 3) directions, the plane wave near it that best matches an orthonormal basis.

    That is (antenna, m), or (source, antenna, m) if each has its own. The fits end at a step that changes the
    antennas' phases by `settled_rad`.
    """
    return _descend(basis.mT, enu_m, frequency_hz, enu * [1, 1, 0], 2, settled_rad)


def best_plane_wave(signature: NDArray, enu_m: NDArray, frequency_hz: float) -> Wavefront:
    """From anywhere in the sky, for a calibrated (feed, antenna) or (antenna,) signature."""
    feeds = np.atleast_2d(signature) / np.linalg.norm(signature)
    size = int(np.clip(16 * np.ceil(6 * aperture_wavelengths(enu_m, frequency_hz) / 16), 64, 2048))
    image = sky_image(feeds.T @ feeds.conj(), enu_m, frequency_hz, size)
    north, west = pixel_offsets(size, 2 / size)[list(divmod(int(np.nanargmax(image)), size))]
    # Pixels fall short of the horizon, where most transmitters are, so it gets a search of its own.
    horizon = enu_direction(np.linspace(0, 360, 2 * size, endpoint=False), 0)
    vectors = turns_to_phasors(enu_m @ horizon.T * (frequency_hz / SPEED_OF_LIGHT))
    lowest = horizon[wave_matches(feeds.T.astype(np.complex64), vectors).argmax()]
    waves = _descend(feeds, enu_m, frequency_hz, np.array([[-west, north, 0], [*lowest[:2], 0]]), 2)
    return max(waves, key=lambda wave: wave.match)


def _from_ground(feeds: NDArray, enu_m: NDArray, frequency_hz: float) -> Wavefront:
    """The best wave from the ground. A large array starts with the antennas around the loudest."""
    loudest = np.abs(feeds).sum(axis=0).argmax()
    order = np.argsort(np.linalg.norm(enu_m - enu_m[loudest], axis=1))
    count = len(order) if len(order) <= _SEED_ANTENNAS else _SEED_ANTENNAS // 2
    seed = np.sort(order[:count])
    points_m, response = ground_grid(enu_m[seed].tobytes(), frequency_hz)
    point_m = points_m[(np.abs(response @ feeds[:, seed].T.astype(np.complex64)) ** 2).sum(axis=1).argmax()]
    start = np.append(point_m, 1) / max(np.hypot(*point_m), 0.1)
    while True:
        part = order[:count]
        (wave,) = _descend(feeds[:, part], enu_m[part], frequency_hz, start[None], 3)
        if count >= len(order):
            return wave
        start, count = wave.parameters, 2 * count


def fit_wavefront(signature: NDArray, array: AntennaArray, frequency_hz: float) -> Wavefront:
    """The wave that best matches a calibrated (feed, antenna) or (antenna,) signature, zero where missing."""
    feeds, enu_m = np.atleast_2d(signature).astype(complex) / np.linalg.norm(signature), array.enu_m
    plane = best_plane_wave(feeds, enu_m, frequency_hz)
    # Outlying antennas may be a whole turn off the plane, so they join in last.
    radii_m = np.linalg.norm(enu_m, axis=1)
    inner = radii_m < 2 * np.median(radii_m)
    start = (
        plane if inner.all() else _descend(feeds * inner, enu_m, frequency_hz, plane.parameters[None], 3)[0]
    )
    (curved,) = _descend(feeds, enu_m, frequency_hz, start.parameters[None], 3)
    if curved.match < _HIGHEST_SIDELOBE:
        ground = _from_ground(feeds, enu_m, frequency_hz)
        # The ground offers more places to match by chance, so it must be the likelier by that much.
        if ground.significance > curved.significance + np.log(1 + aperture_wavelengths(enu_m, frequency_hz)):
            curved = ground
    if curved.parameters[2] > _NEAR_SIGMAS * np.sqrt(curved.covariance[2, 2]) and curved.match > plane.match:
        return curved
    return plane


def ground_map(signature: NDArray, array: AntennaArray, frequency_hz: float, axis_m: NDArray) -> NDArray:
    """(north, east) how well a calibrated (feed, antenna) signature's phases match each place, 0 to 1."""
    feeds = signature.astype(np.complex64)
    rows = [
        ground_response(array.enu_m, frequency_hz, np.column_stack([axis_m, np.full(len(axis_m), north)]))
        @ feeds.T
        for north in axis_m
    ]
    return (np.abs(rows) ** 2).sum(axis=-1) / (np.abs(feeds).sum(axis=1) ** 2).sum()
