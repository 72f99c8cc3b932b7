import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import lofarfa
from lofarfa.sky import frames, stations
from lofarfa.sky.grid import SkyGrid
from lofarfa.sky.imager import baseline_sum, baseline_uvw, baseline_values, cell_weights, direct_sum
from lofarfa.sky.nufft import visibilities_to_image


def literal_image(covariance, positions, frequency, directions):
    vectors = np.exp(2j * np.pi * frequency / 299792458 * directions @ positions.T)
    present = np.isfinite(covariance) & ~np.eye(len(positions), dtype=bool)
    return ((vectors.conj() @ np.where(present, covariance, 0)) * vectors).sum(axis=-1).real / present.sum()


def random_covariance(rng, count, rank):
    factors = rng.normal(size=(count, rank)) + 1j * rng.normal(size=(count, rank))
    return factors @ factors.conj().T


@given(
    seed=st.integers(0, 999),
    count=st.integers(3, 40),
    size=st.integers(8, 90),
    extent=st.sampled_from([3, 30, 300]),
    tilt=st.sampled_from([0, 0.01, 0.3]),
    roughness=st.sampled_from([0, 0.002, 4]),
    scale=st.sampled_from([1e-20, 1, 1e12, 1e33]),
    rank=st.sampled_from([1, 50]),
)
def test_matches_the_direct_sum_for_any_array(seed, count, size, extent, tilt, roughness, scale, rank):
    rng = np.random.default_rng(seed)
    positions = rng.uniform(-extent, extent, (count, 3))
    positions[:, 2] = tilt * positions[:, 0] + roughness * rng.normal(size=count)
    covariance = scale * random_covariance(rng, count, rank)
    covariance[0, 1] = covariance[1, 0] = np.nan
    image = lofarfa.sky_image(covariance, positions, 58e6, size)
    expected = literal_image(covariance, positions, 58e6, lofarfa.pixel_directions(size))
    assert np.array_equal(np.isnan(image), np.isnan(expected))
    assert np.nanmax(np.abs(image - expected)) < 1e-4 * np.nanmax(np.abs(expected))


@pytest.mark.parametrize(
    ("array", "size"),
    [
        (lambda: stations.station_array("DE603", "LBA_INNER"), 132),
        (lambda: stations.superterp_array(6), 1024),
    ],
)
def test_matches_the_direct_sum_on_real_layouts(array, size):
    positions, rng = array().enu_m, np.random.default_rng(0)
    covariance = random_covariance(rng, len(positions), 3)
    image = lofarfa.sky_image(covariance, positions, 58e6, size)
    rows, columns = rng.integers(size, size=(2, 3000))
    expected = literal_image(covariance, positions, 58e6, lofarfa.pixel_directions(size)[rows, columns])
    assert np.nanmax(np.abs(image[rows, columns] - expected)) < 1e-4 * np.nanmax(image)


def test_a_tracked_field_keeps_the_w_term():
    rng = np.random.default_rng(1)
    uvw, values = rng.normal(size=(3, 200)) * 900, np.exp(2j * np.pi * rng.random((1, 200)))
    lmn = lofarfa.pixel_directions(64, 1e-3) - [0, 0, 1]
    expected = (np.exp(-2j * np.pi * lmn @ uvw) @ values[0]).real
    image = visibilities_to_image(uvw, values, 64, 1e-3, phased=True)[0]
    assert np.abs(image - expected).max() < 1e-4 * expected.max()


@pytest.mark.parametrize(
    ("extents", "slopes", "size", "pixel"),
    [
        ((10, 10), (0.03, -0.05), 201, 2 / 201),  # fine pixels, and a slope that shifts the planes
        ((150, 12), (0, 0), 200, 0.01),  # interpolated along one axis
        ((12, 150), (0, 0), 200, 0.01),
        ((400, 400), (0.001, 0.001), 450, 2 / 450),  # several tiles, and baselines that alias
        ((300, 300), (0.7, 0.2), 160, 4e-4),  # a tracked field far from the zenith
    ],
)
def test_matches_the_sum_on_every_path(extents, slopes, size, pixel):
    rng, phased = np.random.default_rng(5), pixel < 1e-3
    uv = rng.uniform(-1, 1, (2, 1200)) * np.array(extents)[:, None]
    uvw = np.vstack([uv, slopes @ uv + 1e-3 * rng.normal(size=1200)])
    values = np.exp(2j * np.pi * rng.random((2, 1200)))
    rows, columns = rng.integers(size, size=(2, 2000))
    lmn = lofarfa.pixel_directions(size, pixel)[rows, columns] - [0, 0, phased]
    expected = (values @ np.exp(-2j * np.pi * lmn @ uvw).T).real
    images = visibilities_to_image(uvw, values, size, pixel, phased=phased)
    assert np.array_equal(np.isnan(images[:, rows, columns]), np.isnan(expected))
    assert np.nanmax(np.abs(images[:, rows, columns] - expected)) < 1e-4 * np.nanmax(images)


@pytest.mark.parametrize(("count", "size"), [(1, 600), (40, 132)])
def test_threads_do_not_change_the_images(monkeypatch, count, size):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    rng, positions = np.random.default_rng(6), stations.station_array("DE603", "LBA_INNER").enu_m
    stack = np.array([random_covariance(rng, len(positions), 2) for _ in range(count)])
    images = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            images.append(lofarfa.sky_image(stack, positions, 58e6, size))
    np.testing.assert_array_equal(*images)


@pytest.mark.parametrize("part", [np.real, np.asarray])
def test_the_sum_over_baselines_is_half_of_the_direct_sum(part):
    rng = np.random.default_rng(7)
    matrix, positions = part(random_covariance(rng, 12, 2)) * (1 - np.eye(12)), rng.normal(0, 90, (12, 3))
    where = positions, 58e6, frames.enu_direction(np.arange(5.0), np.arange(40.0, 45))
    expected = direct_sum(matrix, *where) / 2
    np.testing.assert_allclose(baseline_sum(baseline_values(matrix), *where), expected, atol=1e-4)


@pytest.mark.parametrize("cells", [1, 20000])
def test_large_images_are_made_in_batches_with_the_same_result(monkeypatch, cells):
    rng = np.random.default_rng(4)
    arguments = random_covariance(rng, 20, 2), rng.uniform(-20, 20, (20, 3)), 58e6, 50
    whole = lofarfa.sky_image(*arguments)
    monkeypatch.setattr("lofarfa.sky.nufft._BATCH_CELLS", cells)
    monkeypatch.setattr("lofarfa.sky.planes._STRIP_CELLS", 1)
    np.testing.assert_allclose(lofarfa.sky_image(*arguments), whole, atol=1e-5 * np.nanmax(whole))


def test_stacks_take_a_frequency_each_and_empty_matrices_are_not_zero():
    rng = np.random.default_rng(2)
    positions = rng.uniform(-20, 20, (9, 3))
    stack = np.array([[random_covariance(rng, 9, 2) for _ in range(2)] for _ in range(3)])
    stack[2, 1] = np.nan
    images = lofarfa.sky_image(stack, positions, [[40e6], [50e6], [60e6]], 24)
    np.testing.assert_allclose(images[1, 0], lofarfa.sky_image(stack[1, 0], positions, 50e6, 24), atol=1e-4)
    assert np.isnan(images[2, 1]).all()


@pytest.mark.parametrize(
    ("shape", "frequency", "size", "cause"),
    [
        ((5, 5), 6e7, 32, "positions"),
        ((0, 4, 4), 6e7, 32, "one matrix"),
        ((4, 4), -1, 32, "positive"),
        ((4, 4), 6e7, 10**6, "8192"),
        ((4, 4), 6e7, 32.5, "whole number"),
        ((3, 4, 4), [5e7, 6e7], 32, "broadcasts"),
    ],
)
def test_bad_arguments_are_named(shape, frequency, size, cause):
    with pytest.raises(lofarfa.InputError, match=cause):
        lofarfa.sky_image(np.ones(shape), np.ones((4, 3)), frequency, size)


def test_opposite_baselines_share_a_uv_cell():
    uvw = np.array([[1.0, 1.1, -1.0, 5.0], [2.0, 2.1, -2.0, 0.0], [0, 0, 0, 0]])
    np.testing.assert_allclose(cell_weights(uvw, np.array([1.0, 1, 2, 7]), 0.5), [4, 4, 4, 7])


def test_the_beam_of_a_gaussian_array_is_its_fourier_transform():
    angle = np.radians(30)  # of the array's short axis, and so of the beam's long one
    axes = np.array([[np.sin(angle), np.cos(angle), 0], [np.cos(angle), -np.sin(angle), 0]])
    offsets = np.random.default_rng(3).normal(size=(1500, 2)) * [5, 12]
    positions = offsets @ axes
    grid = SkyGrid(np.array([1.0, 0, 0]), 256, 2 / 256, 1 / 80)
    psf = direct_sum(np.ones((1500, 1500)), positions, frames.SPEED_OF_LIGHT, grid.beam_probes()) / 1500**2
    major, minor, position_angle = grid.fit_beam(psf)
    expected = np.degrees(np.sqrt(np.log(2)) / np.pi / offsets.std(axis=0))
    np.testing.assert_allclose([major, minor], expected, rtol=0.04)
    assert position_angle == pytest.approx(30, abs=3)
    assert baseline_uvw(positions[:3], frames.SPEED_OF_LIGHT)[:, 0] == pytest.approx(
        positions[0] - positions[1]
    )


@pytest.mark.parametrize("tolerance", [1e-2, 1e-3])
def test_a_looser_tolerance_holds(tolerance):
    positions_m = np.random.default_rng(0).uniform(-30, 30, (30, 3)) * [1, 1, 0.05]
    uvw = baseline_uvw(positions_m, 60e6)
    values = np.exp(2j * np.pi * np.array([0.3, -0.4, 0.75**0.5]) @ uvw)[None]
    exact, rough = (visibilities_to_image(uvw, values, 96, 1 / 48, tolerance=t) for t in (3e-5, tolerance))
    assert np.nanmax(np.abs(rough - exact)) < 3 * tolerance * np.nanmax(exact)
