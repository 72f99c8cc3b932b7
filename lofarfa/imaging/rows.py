"""The rows of sources.ecsv and light_curves.ecsv, once the flux scale is known."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import median
from lofarfa.imaging.sources import Factor, UnitSources
from lofarfa.imaging.visibilities import Visibilities
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.flux_scale import BRIGHT_SOURCES, IMPLAUSIBLE, WORST_SPECTRUM, least_sefd_jy
from lofarfa.sky.imager import baseline_sum
from lofarfa.sky.stokes import LOWEST_CORRECTED, Beam, Stokes, beam_toward, to_stokes

Row = dict[str, Any]
UNIDENTIFIED = "unidentified"
_LONE_HANDS = (("XX",), ("YY",), ("RR",), ("LL",))
_FLUX_COLUMNS = ("flux", "flux_error", "fit_error", "q", "q_error", "u", "u_error", "v", "v_error")


def table_rows(
    samples: Mapping[tuple[int, int], Visibilities],
    found: UnitSources,
    powers: NDArray,
    phase_centre: NDArray | None,
    settings: ImageSettings,
) -> dict[str, list[Row]]:
    """By table, from scaled samples at their (time, channel), and (channel, feed) autocorrelations."""
    requested = [found.sources.index(source) for source in catalogue.find_sources(settings.light_curve)]
    factors: dict[tuple[int, int], list[Factor]] = defaultdict(list)
    for factor in found.factors:
        factors[factor.time, factor.channel].append(factor)
    rows: dict[str, list[Row]] = {"sources.ecsv": [], "light_curves.ecsv": []}
    fluxes = _all_fluxes(samples, found, settings)
    for place, sample in samples.items():
        one = _SampleRows(sample, place, found, fluxes.get(place), settings)
        rows["sources.ecsv"] += one.sources(factors[place], powers[place[1]])
        rows["light_curves.ecsv"] += one.light_curves(requested, phase_centre) if requested else []
    return rows


def _flux_values(stokes: Stokes, settings: ImageSettings) -> NDArray[np.float32]:
    """(..., column) in the order of `_FLUX_COLUMNS`. Single precision prints as short numbers."""
    pairs = np.stack([stokes.values, stokes.errors], axis=-1).reshape(*stokes.values.shape[:-1], -1)
    values = np.concatenate([pairs[..., :2], stokes.fit_errors[..., :1], pairs[..., 2:]], axis=-1)
    return values[..., : None if settings.polarised else 3].astype(np.float32)


def _all_fluxes(
    samples: Mapping[tuple[int, int], Visibilities], found: UnitSources, settings: ImageSettings
) -> dict[tuple[int, int], NDArray[np.float32]]:
    """(source, column) for each sample that has a flux scale, found for all times of a subband at once."""
    fluxes = {}
    for channel, scale in {place[1]: sample.scaling.flux for place, sample in samples.items()}.items():
        if scale and found.photometry and found.beam:
            in_jy = scale.apply(
                found.photometry.apparent[:, channel], found.photometry.covariance[:, channel]
            )
            beam = Beam(*(values[:, channel] for values in vars(found.beam).values()))
            for time, values in enumerate(_flux_values(to_stokes(*in_jy, beam, scale.error), settings)):
                fluxes[time, channel] = values
    return fluxes


class _SampleRows:
    """Of one time and subband. `fluxes` are (source, column), or None without a flux scale or a fit."""

    def __init__(
        self,
        sample: Visibilities,
        place: tuple[int, int],
        found: UnitSources,
        fluxes: NDArray | None,
        settings: ImageSettings,
    ) -> None:
        self.sample, self.place, self.found, self.fluxes, self.settings = (
            sample,
            place,
            found,
            fluxes,
            settings,
        )
        self.to_enu = sample.array.icrs_to_enu(sample.time_s)
        self.hands = dict(zip(sample.slots, sample.hands, strict=False))
        self.common = {
            "time": frames.iso_time(sample.time_s),
            "frequency": sample.frequency_hz,
            "unit": "Jy" if sample.scaling.in_jansky else "data",
        }

    def _flux_columns(self, values: NDArray | None, *, trusted: bool, blended: bool = False) -> Row:
        scale = self.sample.scaling.flux
        if values is None or not isfinite(values[0]):
            return {"flag": "no fit" if scale else "no scale"}
        reasons = {
            "beam": not trusted,
            "blended": blended,
            "one hand": self.sample.hands in _LONE_HANDS,
            "scale": bool(scale and scale.borrowed),
        }
        flag = ", ".join(reason for reason, holds in reasons.items() if holds) or "ok"
        return {
            name: value for name, value in zip(_FLUX_COLUMNS, values, strict=False) if isfinite(value)
        } | {"flag": flag}

    def _source_flux(self, number: int) -> Row:
        if self.fluxes is None or not (self.found.beam and self.found.photometry):
            return self._flux_columns(None, trusted=False)
        leaders = self.found.photometry.leaders[self.place].tolist()
        blended = leaders[number] != number or leaders[: len(BRIGHT_SOURCES)].count(number) > 1
        return self._flux_columns(
            self.fluxes[number], trusted=self.found.beam.trusted[self.place][number], blended=blended
        )

    def _own_flux(self, factor: Factor) -> Row:
        """Of an unidentified plane wave, with the typical error of the sample's sources."""
        scale, sample = self.sample.scaling.flux, self.sample
        if not factor.component.is_plane_wave:
            return {"flag": "no position"}
        if not (scale and factor.apparent is not None and self.found.photometry and self.found.beam):
            return self._flux_columns(None, trusted=False)
        covariance = median(self.found.photometry.covariance[self.place])
        beam = beam_toward(sample.array, factor.component.enu, sample.frequency_hz)
        stokes = to_stokes(*scale.apply(factor.apparent, covariance), beam, scale.error)
        return self._flux_columns(_flux_values(stokes, self.settings), trusted=bool(beam.trusted))

    def _is_plausible(self, factor: Factor, number: int, powers: NDArray) -> bool:
        """Whether a factor has the flux of the source that it is toward.

        Without a scale there is still an upper limit, since no autocorrelation is less than the sky's power.
        """
        source, sample, beam = self.found.sources[number], self.sample, self.found.beam
        if source.variable or not beam or sample.array.unknown_beam:
            return True
        own = (*self.place, number)
        expected_jy = source.flux_jy(sample.frequency_hz, sample.time_s) * beam.mueller[own][factor.feed, 0]
        is_sure = beam.trusted[own] and source.flux_error(sample.frequency_hz) < WORST_SPECTRUM
        allowed = IMPLAUSIBLE if is_sure else IMPLAUSIBLE**2
        if scale := sample.scaling.measured or (
            sample.scaling.flux if not sample.subband.in_jansky else None
        ):
            return bool(
                expected_jy / allowed
                < factor.component.power * scale.jy_per_unit[factor.feed]
                < expected_jy * allowed
            )
        least_jy = factor.component.power / powers[factor.feed] * least_sefd_jy(sample.frequency_hz)
        return sample.array.beamformer is not None or not least_jy > expected_jy * allowed

    def sources(self, factors: list[Factor], powers: NDArray) -> list[Row]:
        """A row for each factor, and one for each bright source that is well up and became none."""
        numbers = {
            source.name: number for number, source in enumerate(self.found.sources[: len(BRIGHT_SOURCES)])
        }
        rows, directions, scales = [], [], self.sample.scaling.images.jy_per_unit
        for factor in factors:
            component, number = factor.component, numbers.get(factor.component.name)
            row = {
                "polarisation": self.hands[factor.feed],
                "power": np.float32(component.power * scales[factor.feed]),
            }
            if number is not None and self._is_plausible(factor, number, powers):
                row |= {"source": component.name} | self._source_flux(number)
            else:
                row |= {"source": UNIDENTIFIED} | (
                    self._own_flux(factor) if number is None else self._source_flux(number)
                )
            rows.append(row | ({"match": round(component.match, 3)} if isfinite(component.match) else {}))
            directions.append(component.enu if component.is_plane_wave else np.full(3, np.nan))
        if self.fluxes is not None and not self.sample.subband.tracks:
            named = {row["source"] for row in rows}
            enu = self.found.directions[self.place[0]] @ self.to_enu.T
            for name, number in numbers.items():
                if name not in named and enu[number, 2] > LOWEST_CORRECTED:
                    product = "I" if len(self.hands) > 1 else self.sample.hands[0]
                    rows.append({"polarisation": product, "source": name} | self._source_flux(number))
                    directions.append(enu[number])
        return [
            self.common | row | place for row, place in zip(rows, self._positions(directions), strict=True)
        ]

    def _positions(self, directions_enu: list[NDArray]) -> Iterator[Row]:
        enu = np.reshape(directions_enu, (-1, 3))
        with np.errstate(invalid="ignore"):
            angles = np.round([*frames.ra_dec(enu @ self.to_enu), *frames.azimuth_elevation(enu)], 3)
        for own, is_known in zip(angles.T.tolist(), np.isfinite(enu[:, 0]), strict=True):
            yield dict(zip(("ra", "dec", "azimuth", "elevation"), own, strict=True)) if is_known else {}

    def light_curves(self, numbers: list[int], phase_centre: NDArray | None) -> Iterator[Row]:
        """Beside the photometry, what the three naturally weighted images hold at each position."""
        sample, sources = self.sample, tuple(self.found.sources[number] for number in numbers)
        directions = catalogue.directions(sample.time_s, sources)
        elevations = frames.azimuth_elevation(directions @ self.to_enu.T)[1].round(2).tolist()
        values, weights = sample.stokes_i()
        offsets = directions if phase_centre is None else directions - phase_centre
        positions_m = sample.array.enu_m @ self.to_enu
        pixels = baseline_sum(
            values[:, 0] * (weights / weights.sum()), positions_m, sample.frequency_hz, offsets
        )
        for number, source, elevation, (data, model) in zip(
            numbers, sources, elevations, pixels.T.astype(np.float32), strict=True
        ):
            row = self.common | {"source": source.name, "elevation": elevation}
            if elevation > 0:
                row |= {"before": data, "sources": model, "residual": data - model} | self._source_flux(
                    number
                )
            yield row
