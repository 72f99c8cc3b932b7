"""The measurement operator, the solver and their parts, against identities and the direct sum."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lofarfa.mapping import spool
from lofarfa.mapping.compact import CompactSources
from lofarfa.mapping.operator import Operator
from lofarfa.mapping.prior import Multiresolution
from lofarfa.mapping.restore import through_beam
from lofarfa.mapping.snapshots import SiderealBins, SubbandCoverage, without_bright_sources
from lofarfa.mapping.solver import MapSolver
from lofarfa.mapping.spectrum import split_band
from lofarfa.sky import frames, healpix, stations
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.imager import baseline_values, pairs
from lofarfa.sky.predict import predict_sources
from tests import independent_sky

TIME_S = frames.parse_time("2020-11-11T17:00:00")
SIDEREAL_DAY_S = 86164.0989


def binned(array, times_s, hz, folder):
    """The bright sources alone."""
    subband, bins = SubbandCoverage(array, hz), SiderealBins(folder)
    for time_s in times_s:
        data = baseline_values(predict_sources(array, time_s, hz).products(("XX", "YY")))
        bins.add(
            subband,
            subband.sidereal_bin(time_s),
            without_bright_sources(subband, time_s, 1, data, np.ones(1)),
        )
    return [subband], bins.snapshots({subband: np.ones(2)})


def weighted_operator(folder, threads=1):
    array = stations.station_array("CS002", "LBA_INNER")
    operator = Operator(*binned(array, TIME_S + 3600 * np.arange(10), 40e6, folder), 8, folder, threads)
    operator.each(lambda view: view.set_weights(np.random.default_rng(view.number).random(1128)))
    return operator


@pytest.mark.parametrize(
    ("station", "antenna_set", "hz"), [("PL611", "LBA_INNER", 60e6), ("IE613", "HBA", 120e6), (6, "", 60e6)]
)
def test_the_operator_is_the_direct_sum_through_everybeam(station, antenna_set, hz, tmp_path):
    array = stations.station_array(station, antenna_set) if antenna_set else stations.superterp_array(station)
    operator = Operator(*binned(array, [TIME_S], hz, tmp_path), 32, tmp_path)
    fluxes = np.random.default_rng(0).standard_normal(operator.n_pixels)
    ((ours, ours_beam),) = operator.each(lambda view: (view.forward(fluxes), view.sight.beam))

    itrf = independent_sky.pixel_directions(32) @ frames.icrs_to_itrf(TIME_S).T
    up = itrf @ array.itrf_to_enu[2] > 0
    beam = (np.abs(independent_sky.IndependentSky(array).jones(hz, itrf[up])) ** 2).sum(axis=(1, 2)) / 2
    assert np.abs(ours_beam - beam).max() < 2e-3
    chosen = slice(None, None, len(ours) // 200)
    first, second = (array.itrf_m[antennas[chosen]] for antennas in pairs(len(array))[:2])
    exact = np.exp(2j * np.pi * hz / frames.SPEED_OF_LIGHT * (first - second) @ itrf[up].T) @ (
        ours_beam * fluxes[up]
    )
    assert np.linalg.norm(ours[chosen] - exact) < 1e-4 * np.linalg.norm(exact)


def swept_operator(folder, step_s=1):
    """Twelve subbands in turn, as in an ACC file."""
    array = stations.station_array("CS002", "LBA_INNER")
    subbands, snapshots = [], []
    for number in range(12):
        own, (snapshot,) = binned(array, [TIME_S + step_s * number], 60e6 + 1e6 * number, folder)
        subbands += own
        snapshots.append(replace(snapshot, subband=number))
    operator = Operator(subbands, snapshots, 16, folder)
    operator.spectrum = np.linspace(2, 1, 12)
    operator.each(lambda view: view.set_weights(np.random.default_rng(view.number).random(1128)))
    return operator


@pytest.mark.parametrize(("rough", "error"), [(False, 2e-2), (True, 1e-5)])
def test_the_operator_has_its_adjoint(tmp_path, rough, error):
    operator, random = weighted_operator(tmp_path), np.random.default_rng(1)
    operator.set_extra_points(frames.direction([300, 10], [20, 70]))
    operator.rough = rough
    fluxes, data = (
        random.standard_normal(operator.n_pixels + 2),
        random.standard_normal((10, 2256)).view(complex),
    )
    forward = np.array(operator.each(lambda view: view.weighted(view.forward(fluxes))))
    back = operator.image(lambda view: data[view.number])
    size = np.linalg.norm(back) * (np.linalg.norm(fluxes) if rough else 1)
    assert abs(np.vdot(data, forward).real - back @ fluxes) < error * size


@pytest.mark.parametrize(("step_s", "most_transforms"), [(1, 3), (3600, 12)])
def test_subbands_that_see_one_sky_share_a_symmetric_transform(tmp_path, step_s, most_transforms):
    operator = swept_operator(tmp_path, step_s)
    assert sum(len(groups) for groups, _ in operator._shares) <= most_transforms
    operator.set_extra_points(frames.direction([300, 10], [20, 70]))
    one, other = np.random.default_rng(1).standard_normal((2, operator.n_pixels + 2))
    for unweighted in ((), (0, 4, 5)):
        operator.each(lambda view, out=unweighted: view.set_weights(view.weights * (view.number not in out)))
        exact = sum(
            operator.each(lambda view: np.vdot(view.forward(one), view.weighted(view.forward(one))).real)
        )
        assert one @ operator.normal_image(one) == pytest.approx(exact, rel=5e-3)
        image = operator.image(lambda view: view.forward(one))
        assert np.linalg.norm(operator.normal_image(one) - image) < 0.02 * np.linalg.norm(image)
        assert other @ operator.normal_image(one) == pytest.approx(
            one @ operator.normal_image(other), abs=1e-5 * float(exact)
        )


def test_a_kept_model_follows_the_spectrum_and_the_fluxes(tmp_path):
    operator = swept_operator(tmp_path)
    fluxes = np.random.default_rng(1).standard_normal(operator.n_pixels)
    first = np.array(operator.each(lambda view: view.forward(fluxes)))
    operator.spectrum = 2 * operator.spectrum
    assert np.array_equal(operator.each(lambda view: view.forward(fluxes)), 2 * first)
    assert np.array_equal(operator.each(lambda view: view.forward(2 * fluxes)), 4 * first)


def test_neither_threads_nor_the_disk_change_a_sum(tmp_path, monkeypatch):
    fluxes = np.random.default_rng(0).random(768)
    plain = weighted_operator(tmp_path).image(lambda view: view.misfit(fluxes))
    monkeypatch.setattr(spool, "MEMORY_BYTES", 30000)
    spilled = weighted_operator(tmp_path, threads=3)
    assert len(list(tmp_path.glob("*/*"))) > 8
    assert np.array_equal(spilled.image(lambda view: view.misfit(fluxes)), plain)


def test_days_fold_onto_each_other(tmp_path):
    array = stations.station_array("CS002", "LBA_INNER")
    times_s = TIME_S + np.add.outer(SIDEREAL_DAY_S * np.arange(5), [0, 3600]).ravel()
    assert [snapshot.duration_s for snapshot in binned(array, times_s, 40e6, tmp_path)[1]] == [5, 5]


def test_conjugate_gradients_reach_the_direct_solution(tmp_path):
    operator = weighted_operator(tmp_path)
    solver = MapSolver(operator, 0.25)
    solver.set_weights(lambda view: view.weights)
    solver.amplitude = 0.02
    wanted = np.random.default_rng(0).standard_normal(solver.scales.size) * solver.amplitude
    right_side = solver.analyse(solver.normal_image(wanted)) + solver.precisions * wanted
    error = solver.fluxes(solver.inverse(right_side, 1e-12) - wanted)
    assert solver.converged
    assert np.abs(error).max() < 0.02 * solver.amplitude


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.sampled_from([2, 8, 32]))
def test_analysis_is_the_adjoint_of_synthesis(seed, nside):
    random = np.random.default_rng(seed)
    sources = CompactSources(0.1, frames.direction(random.uniform(0, 360, 3), [-90, 5, 90]))
    for basis, count in ((Multiresolution(nside), Multiresolution(nside).size), (sources, 9)):
        values = basis.synthesise(coefficients := random.standard_normal(count))
        probe = random.standard_normal(len(values))
        assert values @ probe == pytest.approx(coefficients @ basis.analyse(probe))


def test_pixels_are_astropys():
    assert np.abs(healpix.pixel_directions(8) - independent_sky.pixel_directions(8)).max() < 1e-6


@pytest.mark.parametrize(("size", "pixel"), [(64, 2 / 64), (33, 2 / 33), (40, 0.004)])
def test_a_source_through_the_beam_is_a_gaussian(size, pixel):
    grid = SkyGrid(frames.direction(30, 50), size, pixel, 0.05, phased=False)
    source, angle = frames.direction(36, 48), np.radians(30)
    (column, row), (rows, columns) = grid.to_pixels(source), np.indices((size, size))
    east, north = np.degrees(pixel) * (column - columns), np.degrees(pixel) * (rows - row)
    along, across = east * np.sin(angle) + north * np.cos(angle), east * np.cos(angle) - north * np.sin(angle)
    expected = 7 * 0.5 ** ((2 * along / 5) ** 2 + (2 * across / 3) ** 2)
    assert np.abs(through_beam(source[None], np.array([7.0]), grid, (5, 3, 30)) - expected).max() < 0.01


def test_a_quarter_of_the_sphere_gives_all_pixels_and_their_refinement():
    from astropy_healpix import healpix_to_xyz

    directions = np.transpose(healpix_to_xyz(np.arange(12 * 8**2), 8, order="nested"))
    directions = directions @ healpix.galactic_to_icrs().T
    np.testing.assert_allclose(healpix.pixel_directions(8), directions, atol=1e-12)
    values, (pixels, weights) = np.random.default_rng(0).normal(size=12 * 4**2), healpix.refinement(4)
    expected = healpix.interpolate(values, directions)
    np.testing.assert_allclose((values[pixels] * weights).sum(axis=1), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("mhz", "count", "expected"),
    [
        ([58], None, [[58]]),
        ([30, 45, 60], None, [[30, 45, 60]]),
        ([30, 40, 55, 80], None, [[30, 40], [55, 80]]),
        ([20, 25, 150], None, [[20, 25], [150]]),
        ([20, 25, 150], 1, [[20, 25, 150]]),
    ],
)
def test_a_plane_spans_an_octave_at_most_by_default(mhz, count, expected):
    assert [group.tolist() for group in split_band(np.array(mhz), count)] == expected
