"""The measurement operator A, from fluxes on the sky to all snapshots' visibilities, and its adjoint.

Each snapshot is weighted by Q: its inverse variances, with the flux and position of the bright sources and
of any peaks on the horizon projected out. So the fit has those free, and the map does not depend on them.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.mapping.snapshots import Snapshot, SubbandCoverage
from lofarfa.mapping.spool import MEMORY_BYTES, Spool
from lofarfa.sky import frames, healpix
from lofarfa.sky.beam import power_beam
from lofarfa.sky.fourier import BaselineTransform
from lofarfa.threads import runs

#: The transforms' errors: exact, and rough for steps that an exact residual then corrects.
_EXACT, _ROUGH = 1e-4, 2e-2
_Transforms = dict[tuple[int, float], BaselineTransform]
_Part = tuple[NDArray, NDArray]  # some points, and their values
_GROUP_BASELINES = 2**17  # at most; with more, they and not the points take the time
_COLLECTED_SNAPSHOTS = 2**11  # their transforms leave about 10 MB of garbage
_BEAM_POINTS = 2**13  # evaluated at once, so that they stay in cache
_SHARES = 8  # of the snapshots. They do not depend on the threads, so neither do the sums


@dataclass(frozen=True, eq=False)
class _Sight:
    """Which points are up in a snapshot, and the beam of Stokes I toward them."""

    up: NDArray[np.int32]
    beam: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class _Weights:
    """(baseline,) inverse variances of a visibility's real part, and the covariance of `fit_free`."""

    values: NDArray[np.float32]
    free_covariance: NDArray[np.float32]


class _Model(NamedTuple):
    """A snapshot's visibilities of some fluxes, without the spectrum."""

    fluxes: NDArray
    rough: bool
    visibilities: NDArray[np.complex64]


@dataclass(eq=False)
class _Group:
    """Snapshots of successive subbands whose sky and beam differ by less than the rough transforms' error.

    They share one such transform, which is to the baselines of those that are `served`.
    """

    numbers: list[int]
    served: Sequence[int] = ()
    transform: BaselineTransform | None = None


class Operator:
    """Its points are the pixels of a HEALPix map, then any that `set_extra_points` gives.

    Attributes
    ----------
    directions : (3, point) ICRS
    spectrum : (subband,) the flux of the sky in each subband, over that of the points
    rough : whether the snapshots' own `forward` takes the quicker transform too
    beam_norms : (snapshot,) of the beam over the pixels
    with_weight : the snapshots that have any
    horizon_enu : by snapshot, the (peak, 3) directions on its horizon that are projected out
    """

    def __init__(
        self,
        subbands: Sequence[SubbandCoverage],
        snapshots: Iterable[Snapshot],
        nside: int,
        folder: Path | None,
        threads: int = 1,
    ) -> None:
        self.subbands, self.nside, self.n_pixels, self.threads = subbands, nside, 12 * nside**2, threads
        self.spectrum, self.rough = np.ones(len(subbands)), False
        self._uncollected = 0
        self.with_weight: set[int] = set()
        self.horizon_enu: dict[int, NDArray] = {}
        self.templates: dict[int, NDArray] = {}  # of the snapshots with weight, while memory lasts
        self.models: dict[int, _Model] = {}  # the latest, while memory lasts
        self.snapshots, self.weights = Spool[Snapshot](folder), Spool[_Weights](folder)
        for number, snapshot in enumerate(snapshots):
            self.snapshots[number] = snapshot
        self.directions = np.ascontiguousarray(healpix.pixel_directions(nside).T, np.float32)
        self.sights = Spool[_Sight](folder)
        self._share_out([_Group([number]) for number in range(len(self))])

        def look(view: SnapshotOperator) -> float:
            sight = self.sights[view.number] = view.sight_of(self.directions)
            return float(np.linalg.norm(sight.beam))

        self.beam_norms = np.array(self.each(look))
        if len(subbands) > 1:
            self._share_out(self._groups())

    def _share_out(self, groups: list[_Group]) -> None:
        self._shares: list[tuple[list[_Group], _Transforms]] = [
            ([groups[place] for place in places], {})
            for places in np.array_split(np.arange(len(groups)), _SHARES)
            if len(places)
        ]

    def _groups(self) -> list[_Group]:
        groups: list[_Group] = []
        first = last = None
        for number in range(len(self)):
            view = SnapshotOperator(self, number, {})
            if (
                first
                and last
                and view.subband is not last.subband
                and (1 + number - first.number) * len(view.subband.lengths) <= _GROUP_BASELINES
                and view.resembles(first)
            ):
                groups[-1].numbers.append(number)
            else:
                first = view
                groups.append(_Group([number]))
            last = view
        return groups

    def __len__(self) -> int:
        return len(self.snapshots)

    def set_extra_points(self, directions: NDArray) -> None:
        """(point, 3) ICRS directions, in place of any earlier ones."""
        extra = directions.T.astype(np.float32)
        self.directions = np.concatenate([self.directions[:, : self.n_pixels], extra], axis=1)

        def extend(view: SnapshotOperator) -> None:
            old, new = self.sights[view.number], view.sight_of(extra)
            kept = slice(np.searchsorted(old.up, self.n_pixels))
            up, beam = np.append(old.up[kept], new.up + self.n_pixels), np.append(old.beam[kept], new.beam)
            self.sights[view.number] = _Sight(up, beam)

        self.each(extend)

    def _over_shares(self, work: Callable[[list[_Group], _Transforms], Any]) -> list:
        # Each call of FINUFFT leaves reference cycles, and our processes hardly ever collect of themselves.
        self._uncollected += len(self)
        if self._uncollected > _COLLECTED_SNAPSHOTS:
            self._uncollected = 0
            gc.collect(0)
        if min(self.threads, len(self._shares)) == 1:
            return [work(*share) for share in self._shares]
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(lambda share: work(*share), self._shares))

    def _views(self, groups: list[_Group], transforms: _Transforms) -> Iterator["SnapshotOperator"]:
        return (SnapshotOperator(self, number, transforms) for group in groups for number in group.numbers)

    def each(self, function: Callable[["SnapshotOperator"], Any]) -> list:
        """What a function makes of every snapshot."""
        shares = self._over_shares(lambda *share: [*map(function, self._views(*share))])
        return [item for share in shares for item in share]

    def _sum(self, parts: Callable[[list[_Group], _Transforms], Iterable[_Part]]) -> NDArray[np.float64]:
        def add_up(groups: list[_Group], transforms: _Transforms) -> NDArray:
            sums = np.zeros(self.directions.shape[1])
            for up, values in parts(groups, transforms):
                np.add.at(sums, up, values.astype(float, copy=False))
            return sums

        return reduce(np.add, self._over_shares(add_up))

    def total(self, function: Callable[["SnapshotOperator"], NDArray]) -> NDArray[np.float64]:
        """(point,) the sum over the snapshots of a function's values at the points that are up."""
        return self._sum(lambda *share: ((view.up, function(view)) for view in self._views(*share)))

    def _joint(self, groups: list[_Group], transforms: _Transforms) -> Iterator["_JointOperator"]:
        for group in groups:
            numbers = [number for number in group.numbers if number in self.with_weight]
            if views := [SnapshotOperator(self, number, transforms) for number in numbers]:
                yield _JointOperator(self, group, views)

    def image(self, visibilities: Callable[["SnapshotOperator"], NDArray]) -> NDArray[np.float64]:
        """(point,) Aᵀ Q v, for a function that gives the v of each snapshot with weight.

        Aᵀ is always rough. It only weighs the residuals, so its errors do not bias a fit.
        """
        return self._sum(
            lambda *share: (joint.image(map(visibilities, joint.views)) for joint in self._joint(*share))
        )

    def normal_image(self, fluxes: NDArray) -> NDArray[np.float64]:
        """(point,) Aᵀ Q A of (point,) fluxes, with the rough A."""
        return self._sum(lambda *share: (joint.image(joint.forward(fluxes)) for joint in self._joint(*share)))


class _JointOperator:
    """The rough operator of some snapshots of a group, which see the sky as the middle one does.

    The points are then spread once for all their baselines.
    """

    def __init__(self, operator: Operator, group: _Group, views: list["SnapshotOperator"]) -> None:
        self.views, self._middle = views, views[len(views) // 2]
        numbers, norms = [view.number for view in views], operator.beam_norms
        levels = operator.spectrum[[view.snapshot.subband for view in views]]
        self._levels = (levels * norms[numbers] / norms[self._middle.number]).astype(np.float32)[:, None]
        if len(views) > 1 and group.served != numbers:
            to_enu = self._middle.snapshot.icrs_to_enu
            uvw = np.hstack([to_enu @ view.snapshot.icrs_to_enu.T @ view.subband.uvw for view in views])
            group.served, group.transform = numbers, BaselineTransform(uvw, 1, _ROUGH, real=True)
        self._transform = group.transform if len(views) > 1 else views[0].transform(_ROUGH)

    @cached_property
    def _to_points(self) -> BaselineTransform:
        assert self._transform
        return self._middle.pointed(self._transform)

    def forward(self, fluxes: NDArray) -> NDArray[np.complex64]:
        """(snapshot, baseline) visibilities of (point,) fluxes."""
        apparent = fluxes.take(self._middle.up) * self._middle.sight.beam
        return self._to_points.forward(apparent[None]).reshape(len(self.views), -1) * self._levels

    def image(self, visibilities: Iterable[NDArray]) -> _Part:
        """Aᵀ Q of each snapshot's."""
        weighted = self._levels * [
            view.weighted(own) for view, own in zip(self.views, visibilities, strict=True)
        ]
        return self._middle.up, self._to_points.adjoint(weighted.reshape(1, -1))[0] * self._middle.sight.beam


class SnapshotOperator:
    """One snapshot's part of the operator, for one use in one thread."""

    def __init__(self, operator: Operator, number: int, transforms: _Transforms) -> None:
        self._operator, self.number, self._transforms = operator, number, transforms
        self.snapshot = operator.snapshots[number]
        self.subband = operator.subbands[self.snapshot.subband]

    def sight_of(self, directions: NDArray) -> _Sight:
        enu = directions.T @ self.snapshot.icrs_to_enu.T
        up = np.flatnonzero(enu[:, 2] > 0).astype(np.int32)
        beam = np.empty(len(up), np.float32)
        for part in runs(len(up), _BEAM_POINTS):
            beam[part] = self.beam_toward(enu[up[part]])
        return _Sight(up, beam)

    def beam_toward(self, directions_enu: NDArray) -> NDArray[np.float64]:
        return power_beam(self.subband.array, directions_enu, self.subband.frequency_hz) @ self.snapshot.feeds

    def resembles(self, other: "SnapshotOperator") -> bool:
        """Whether it has the same array, sky to a radian of the longest fringe, and shape of beam."""
        turn = np.linalg.norm(self.snapshot.icrs_to_enu - other.snapshot.icrs_to_enu) / np.sqrt(2)
        if (
            self.subband.array.key != other.subband.array.key
            or 2 * np.pi * turn * self.subband.lengths.max() > 1
        ):
            return False
        difference = np.zeros(self._operator.directions.shape[1], np.float32)
        difference[self.up] = self.sight.beam / self._operator.beam_norms[self.number]
        difference[other.up] -= other.sight.beam / self._operator.beam_norms[other.number]
        return bool(np.linalg.norm(difference) < _ROUGH)

    @cached_property
    def sight(self) -> _Sight:
        return self._operator.sights[self.number]

    @cached_property
    def up(self) -> NDArray[np.intp]:
        return self.sight.up.astype(np.intp)

    @cached_property
    def response(self) -> NDArray[np.float32]:
        """The apparent flux of each point that is up, per unit of its flux."""
        return self.sight.beam * self._brightness

    @property
    def _brightness(self) -> np.float32:
        return np.float32(self._operator.spectrum[self.snapshot.subband])

    def transform(self, tolerance: float) -> BaselineTransform:
        """That to its baselines, which the subband's other snapshots use too."""
        if (key := (self.snapshot.subband, tolerance)) not in self._transforms:
            self._transforms[key] = BaselineTransform(self.subband.uvw.astype(float), 1, tolerance, real=True)
        return self._transforms[key]

    def pointed(self, transform: BaselineTransform) -> BaselineTransform:
        """The transform, looking at the points that are up."""
        if transform.target is not self.sight:
            directions = self._operator.directions.take(self.up, axis=1)
            transform.look_at(directions, self.snapshot.icrs_to_enu, self.sight)
        return transform

    def forward(self, fluxes: NDArray) -> NDArray[np.complex64]:
        """(baseline,) visibilities of (point,) fluxes, which must not be changed in place afterwards."""
        kept, rough = self._operator.models, self._operator.rough
        if not ((model := kept.get(self.number)) and model.fluxes is fluxes and model.rough == rough):
            transform = self.pointed(self.transform(_ROUGH if rough else _EXACT))
            model = _Model(
                fluxes, rough, transform.forward((fluxes.take(self.up) * self.sight.beam)[None])[0]
            )
            if (self.number + 1) * model.visibilities.nbytes < MEMORY_BYTES / 4:
                kept[self.number] = model
        return model.visibilities * self._brightness

    def rough_image(self, directions_enu: NDArray, visibilities: NDArray) -> NDArray[np.float32]:
        """The dirty image toward (point, 3) other directions, without the beam."""
        transform = self.transform(_ROUGH)
        transform.look_at(directions_enu.T)
        return transform.adjoint(visibilities[None])[0]

    @cached_property
    def bright_up(self) -> NDArray[np.bool_]:
        return self.snapshot.bright_enu[:, 2] > 0

    @property
    def horizon_enu(self) -> NDArray[np.float64]:
        return self._operator.horizon_enu.get(self.number, np.empty((0, 3)))

    @property
    def free_enu(self) -> NDArray[np.float64]:
        """(source, 3) the bright sources that are up, then the peaks on the horizon."""
        return np.concatenate([self.snapshot.bright_enu[self.bright_up], self.horizon_enu])

    def add_horizon_peak(self, direction_enu: NDArray) -> None:
        self._operator.horizon_enu[self.number] = np.vstack([self.horizon_enu, direction_enu])
        vars(self).pop("_templates", None)
        self._operator.templates.pop(self.number, None)
        self.set_weights(self.weights)

    @cached_property
    def _templates(self) -> NDArray[np.float32]:
        """(3 × source, 2 × baseline) as reals: each source that is free, and its slopes east and north."""
        if self.number in (kept := self._operator.templates):
            return kept[self.number]
        enu, to_enu = self.free_enu, self.snapshot.icrs_to_enu
        tangents = (2 * np.pi * frames.tangent_axes(enu @ to_enu)[:, :2] @ to_enu.T).astype(np.float32)
        fringes = self.subband.fringes(enu)[:, None]
        templates = np.concatenate([fringes, (1j * fringes) * (tangents @ self.subband.uvw)], axis=1)
        templates = templates.reshape(-1, templates.shape[-1]).view(np.float32)
        if (len(kept) + 1) * templates.nbytes < MEMORY_BYTES / 2:
            kept[self.number] = templates
        return templates

    @cached_property
    def _weights(self) -> _Weights:
        return self._operator.weights[self.number]

    @property
    def weights(self) -> NDArray[np.float32]:
        return self._weights.values

    @property
    def bright_variances(self) -> NDArray[np.float32]:
        """Of the apparent fluxes of the bright sources that are up; 0 where the data say nothing."""
        return self._weights.free_covariance.diagonal()[::3][: self.bright_up.sum()]

    def set_weights(self, values: NDArray) -> None:
        """(baseline,) inverse variances of a visibility's real part."""
        values = values.astype(np.float32)
        covariance = np.zeros((3 * len(self.free_enu),) * 2)
        self._operator.with_weight.discard(self.number)
        if values.any():
            self._operator.with_weight.add(self.number)
            normal = (self._templates * values.repeat(2)) @ self._templates.T
            scales = np.divide(
                1, np.sqrt(normal.diagonal()), out=np.zeros(len(normal)), where=normal.diagonal() > 0
            )
            outer = np.outer(scales, scales)
            covariance = np.linalg.pinv(normal * outer, hermitian=True, rtol=1e-4) * outer
        self._weights = self._operator.weights[self.number] = _Weights(values, covariance.astype(np.float32))

    def fit_free(self, visibilities: NDArray) -> tuple[NDArray[np.float32], NDArray[np.complex64]]:
        """The fit of the sources at `free_enu`, and what it leaves.

        It is (source, 3): the apparent flux, and that times the offset east and north in radians.
        """
        visibilities = visibilities.astype(np.complex64, copy=False)
        fit = self._weights.free_covariance @ (
            self._templates @ (self.weights * visibilities).view(np.float32)
        )
        return fit.reshape(-1, 3), visibilities - (fit @ self._templates).view(np.complex64)

    def weighted(self, visibilities: NDArray) -> NDArray[np.complex64]:
        """Q v."""
        return self.weights * self.fit_free(visibilities)[1]

    def misfit(self, fluxes: NDArray) -> NDArray[np.complex64]:
        """The data less these points, with whatever is left of the bright sources."""
        return self.snapshot.visibilities - self.forward(fluxes)

    def residual(self, fluxes: NDArray) -> NDArray[np.complex64]:
        """The data less these points and the bright sources."""
        return self.fit_free(self.misfit(fluxes))[1]
