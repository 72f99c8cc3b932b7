"""Series of samples, which are interpolated in time, against the sum that defines their image."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from lofarfa.imaging.factor_file import FactorFile, pack_factors
from lofarfa.imaging.gridding import make_images
from lofarfa.imaging.scaling import ScaleGroup
from lofarfa.imaging.visibilities import block_visibilities
from lofarfa.settings.image import ImageSettings
from lofarfa.sky import frames, stations
from lofarfa.sky.block_fit import fit_block
from lofarfa.sky.grid import choose_grid
from lofarfa.sky.imager import baseline_values
from lofarfa.sky.nufft import pixel_offsets
from lofarfa.sky.simulation import Scene

START = frames.parse_time("2020-11-11T17:00:00")
ARRAY = stations.station_array("CS002", "LBA_OUTER")


@pytest.mark.parametrize("step_s", [0.0, 1.0, 10.0, 37.0, 900.0])
@pytest.mark.parametrize("field_deg", [None, 20.0])
def test_a_series_gives_the_sum_over_its_samples(step_s, field_deg):
    """The data are noise, which is the hardest case: nothing in them is smooth in time."""
    rng, hz = np.random.default_rng(1), 80e6
    times_s = START + step_s * np.sort(rng.uniform(0, 40, 40))
    block = Scene(array=ARRAY, diffuse=False).observe(times_s, hz)
    noise = rng.normal(size=(*block.covariance.shape, 2)) @ [1, 1j]
    block = replace(block, covariance=noise, weights=rng.uniform(1, 3, (40, 1, 1, 1, 1)) * np.ones((4, 1, 1)))
    centre = field_deg and frames.direction(300, 40)
    grid = choose_grid(ARRAY, centre, times_s[20], hz, size=64, field_deg=field_deg)
    subband, unknown = ScaleGroup(None, None, True, hz), (np.full(2, np.nan), np.zeros((2, 0, 2)))
    samples = [block_visibilities(block, (time, 0), subband, {}, *unknown) for time in range(40)]
    image = make_images(samples, grid, ImageSettings()).planes[0, 0]

    rows, columns = rng.integers(12, 52, (2, 30))
    offsets = pixel_offsets(grid.size, grid.pixel)
    east, north = -offsets[columns], offsets[rows]
    lmn = np.stack([east, north, np.sqrt(1 - east**2 - north**2) - grid.phased], axis=-1)
    vectors = frames.steering(ARRAY.icrs_m(times_s), hz, lmn @ grid.axes).mT
    fringes = baseline_values(vectors.conj()[..., None] * vectors[..., None, :])
    sums = np.matvec(fringes, baseline_values(noise[:, 0, :2].mean(axis=1))).real / fringes.shape[-1]
    truth = np.average(sums, axis=0, weights=block.weights[:, 0, 0, 0, 0])
    assert np.abs(image[rows, columns] - truth).max() < 1e-4 * np.nanmax(image)


def test_noise_that_is_stored_in_tiles_reads_back_whole(tmp_path):
    """An array of 100 antennas in random order fills whole and partial tiles."""
    whole, order = stations.superterp_array(3), np.random.default_rng(0).permutation(144)[:100]
    for antennas in (np.sort(order), order):
        array = replace(whole, antenna_names=whole.antenna_names[:100], itrf_m=whole.itrf_m[antennas])
        block = Scene(array=array, diffuse=False).observe(START, 60e6)
        fits = list(fit_block(block, ImageSettings()))
        file = FactorFile(tmp_path / "factors.h5")
        for factors in 2 * pack_factors(block, fits):
            file.append(factors)
        file.close()
        with h5py.File(tmp_path / "factors.h5") as stored:
            noise = 2 * [matrix.fit.noise for matrix in fits]
            np.testing.assert_allclose(stored["array0/noise"][()], noise, rtol=1e-5)
