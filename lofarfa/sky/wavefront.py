"""Where a signature comes from: a spherical wave, of which a plane wave is the limit.

A point at n / κ, with n a unit vector, is nearer to the antenna at r than to the array's centre by

    (2 n·r − κ r²) / (1 + √(1 − 2 κ n·r + κ² r²)).

This is smooth through κ = 0, so one fit of (n_east, n_north, κ) serves near and far.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.sky.array import AntennaArray
from lofarfa.sky.bearings import brightest_direction
from lofarfa.sky.frames import SPEED_OF_LIGHT, azimuth_elevation, turns_to_phasors

_CLEAR_MATCH = 0.85  # no other start can do better
_LEAST_SIGNIFICANCE = 13.0  # chance reaches about the logarithm of the number of places tried
_SEED_ANTENNAS = 96
_NEAR_SIGMAS = 3.5
_ALIKE = 1.7  # gains that come from the sky err alike in neighbouring antennas, which scatter cannot show


@dataclass(frozen=True, eq=False)
class Wavefront:
    """A fitted wave.

    Attributes
    ----------
    parameters : (3,) n_east, n_north, and κ in 1/m, which is 0 unless the curvature is significant
    covariance : (3, 3) of those, from the scatter of the phases, which includes the errors of the gains
    match : the share of the signature's power that is in this wave
    significance : match × the number of antennas, which is 1 on average for an arbitrary wave
    """

    parameters: NDArray[np.float64]
    covariance: NDArray[np.float64]
    match: float
    significance: float

    @property
    def found(self) -> bool:
        return self.significance > _LEAST_SIGNIFICANCE or self.match > _CLEAR_MATCH

    @property
    def is_near(self) -> bool:
        return bool(self.parameters[2] > 0)

    @property
    def enu(self) -> NDArray[np.float64]:
        flat = self.parameters[:2] / max(1, np.hypot(*self.parameters[:2]))
        return np.append(flat, np.sqrt(max(0, 1 - flat @ flat)))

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
        path_m = _path(array.enu_m, self.parameters, self.enu[2])[0]
        return np.exp(2j * np.pi * frequency_hz / SPEED_OF_LIGHT * path_m)


def _path(enu_m: NDArray, parameters: NDArray, up: float) -> tuple[NDArray, NDArray]:
    """(antenna,) path differences, and their (antenna, 3) slopes with n_up held."""
    curvature, squares = parameters[2], (enu_m**2).sum(axis=1)
    along = enu_m @ np.append(parameters[:2], up)
    root = np.sqrt(np.maximum(1 - 2 * curvature * along + curvature**2 * squares, 1e-4))
    path = (2 * along - curvature * squares) / (1 + root)
    return path, np.column_stack([enu_m[:, :2], (path**2 - squares) / 2]) / root[:, None]


def _descend(feeds: NDArray, enu_m: NDArray, wavenumber: float, start: NDArray, free: int) -> Wavefront:
    """Gauss–Newton on the phases of (feed, antenna) signatures, with the first `free` parameters."""
    parameters, size = np.array(start, float), np.abs(feeds)
    totals = size.sum(axis=1, keepdims=True)
    weights = size * totals  # a feed counts by its power
    share = weights.sum(axis=0) / weights.sum()
    for _ in range(30):
        flat = parameters[:2] @ parameters[:2]
        up = np.sqrt(max(0, 1 - flat))
        path, slopes = _path(enu_m, parameters, up)
        slopes[:, :2] -= enu_m[:, 2:] * parameters[:2] / max(up, 0.1) * (flat < 1)
        slopes = wavenumber * (slopes - share @ slopes)[:, :free]
        turned = feeds * np.exp(-1j * wavenumber * path)
        sums = turned.sum(axis=1, keepdims=True)
        errors = (turned * np.exp(-1j * np.angle(sums)) * totals).sum(axis=0) / weights.sum()
        normal = (slopes.T * share) @ slopes
        # Damped, since an array that hardly resolves the wave lets the parameters run away.
        inverse = np.linalg.inv(normal + np.diag(1e-6 * normal.diagonal() + 1e-2))
        step = inverse @ (errors.imag @ slopes)
        swing = np.sqrt(step @ normal @ step)
        parameters[:free] += step / max(1, swing)
        if swing < 1e-4:
            break
    used = np.count_nonzero(share)
    # The sandwich estimate, with each antenna's residual enlarged by its pull on the fit.
    leverage = share * (1 + np.vecdot(slopes @ inverse, slopes))
    pulls = slopes * (errors.imag / (1 - leverage.clip(max=0.9)))[:, None] @ inverse / errors.real.sum()
    covariance = np.zeros((3, 3))
    covariance[:free, :free] = _ALIKE**2 * pulls.T @ pulls + 1e-8 * inverse
    match = float((np.abs(sums) ** 2).sum() / (used * (size**2).sum()))
    return Wavefront(parameters, covariance, match, match * used)


def ground_response(enu_m: NDArray, frequency_hz: float, points_m: NDArray) -> NDArray[np.complex64]:
    """(point, antenna) conjugate phases of waves from (point, 2) places in the plane of the antennas."""
    plane = np.linalg.lstsq(np.column_stack([enu_m[:, :2], np.ones(len(enu_m))]), enu_m[:, 2])[0]
    points = np.column_stack([points_m, points_m @ plane[:2] + plane[2]])
    squares = (points**2).sum(axis=1)[:, None] + (enu_m**2).sum(axis=1) - 2 * points @ enu_m.T
    return turns_to_phasors(np.sqrt(squares.clip(0)) * (frequency_hz / SPEED_OF_LIGHT))


@lru_cache(maxsize=2)
def _ground_grid(positions: bytes, frequency_hz: float) -> tuple[NDArray, NDArray]:
    """Places close enough together that a wave from anywhere on the ground resembles one of theirs."""
    enu_m = np.frombuffer(positions).reshape(-1, 3)
    centre, wavelength_m = enu_m[:, :2].mean(axis=0), SPEED_OF_LIGHT / frequency_hz
    radius_m = np.linalg.norm(enu_m[:, :2] - centre, axis=1).max()
    waves = min(radius_m / wavelength_m, 30)
    axis = np.linspace(-1.2, 1.2, int(7 * waves) + 8)
    inside = (axis + 1j * axis[:, None]).ravel()
    rings = np.linspace(0, 1 / 1.2, int(2.5 * waves) + 4)[1:]
    outside = np.exp(2j * np.pi * np.linspace(0, 1, int(22 * waves) + 16, endpoint=False)) / rings[:, None]
    places = radius_m * np.concatenate([inside[np.abs(inside) < 1.2], outside.ravel()])
    points_m = centre + np.column_stack([places.real, places.imag])
    return points_m, ground_response(enu_m, frequency_hz, points_m)


def _from_ground(feeds: NDArray, enu_m: NDArray, frequency_hz: float) -> Wavefront:
    """The best wave from the ground. A large array starts with the antennas around the loudest."""
    loudest = np.abs(feeds).sum(axis=0).argmax()
    order = np.argsort(np.linalg.norm(enu_m - enu_m[loudest], axis=1))
    count = len(order) if len(order) <= _SEED_ANTENNAS else _SEED_ANTENNAS // 2
    seed = np.sort(order[:count])
    points_m, response = _ground_grid(enu_m[seed].tobytes(), frequency_hz)
    point_m = points_m[(np.abs(response @ feeds[:, seed].T.astype(np.complex64)) ** 2).sum(axis=1).argmax()]
    start = np.append(point_m, 1) / max(np.hypot(*point_m), 0.1)
    while True:
        part = order[:count]
        wave = _descend(feeds[:, part], enu_m[part], 2 * np.pi * frequency_hz / SPEED_OF_LIGHT, start, 3)
        if count >= len(order):
            return wave
        start, count = wave.parameters, 2 * count


def fit_wavefront(signature: NDArray, array: AntennaArray, frequency_hz: float) -> Wavefront:
    """The wave that best matches a calibrated (feed, antenna) or (antenna,) signature, zero where missing."""
    feeds, enu_m = np.atleast_2d(signature).astype(complex), array.enu_m
    wavenumber = 2 * np.pi * frequency_hz / SPEED_OF_LIGHT
    loudest = feeds[np.linalg.norm(feeds, axis=1).argmax()]
    start = np.append(brightest_direction(loudest, enu_m, frequency_hz)[0][:2], 0)
    plane = _descend(feeds, enu_m, wavenumber, start, 2)
    # Outlying antennas may be a whole turn off the plane, so they join in last.
    radii_m = np.linalg.norm(enu_m, axis=1)
    inner = radii_m < 2 * np.median(radii_m)
    start = plane.parameters
    if not inner.all():
        start = _descend(feeds * inner, enu_m, wavenumber, start, 3).parameters
    curved = _descend(feeds, enu_m, wavenumber, start, 3)
    if curved.match < _CLEAR_MATCH:
        ground = _from_ground(feeds, enu_m, frequency_hz)
        # The ground offers more places to match by chance.
        if ground.significance > curved.significance + 3:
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
