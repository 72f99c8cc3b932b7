"""The transform from points on the sky to baselines."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lofarfa.sky import frames
from lofarfa.sky.fourier import BaselineTransform


@given(
    seed=st.integers(0, 2**32),
    extent=st.sampled_from([(0.3, 0.3, 0), (12, 12, 0), (40, 0, 0), (60, 30, 0.01), (9, 9, 2), (0, 0, 3)]),
    tilt=st.sampled_from([0, 0.1]),
    real=st.booleans(),
)
def test_it_is_the_direct_sum_and_has_its_adjoint(seed, extent, tilt, real):
    random = np.random.default_rng(seed)
    uvw = (random.uniform(-1, 1, (50, 3)) * extent).T
    uvw[2] += tilt * uvw[0]
    directions = frames.enu_direction(random.uniform(0, 360, 200), random.uniform(0, 90, 200)).T
    fluxes, probe = random.standard_normal((2, 200)), random.standard_normal((2, 100)).view(complex)
    transform = BaselineTransform(uvw, 2, real=real)
    transform.look_at(directions)
    exact, fast = fluxes @ np.exp(2j * np.pi * directions.T @ uvw), transform.forward(fluxes)
    size = np.linalg.norm(fluxes) * np.sqrt(50)
    assert np.linalg.norm(fast - exact) < 1e-4 * size
    assert abs(np.vdot(probe, fast).real - np.vdot(transform.adjoint(probe), fluxes)) < 1e-4 * size
