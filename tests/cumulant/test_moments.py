import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lofarfa.cumulant import Quadricovariance, foobi, quadricovariance
from lofarfa.cumulant.experiments import qam_mixture, random_mixing
from lofarfa.cumulant.hermitian import Coordinates
from lofarfa.errors import InputError
from tests.cumulant.literal import literal_cumulant

quick = settings(max_examples=20)
problems = given(st.integers(1, 5), st.booleans(), st.integers(0, 1000))


def skewed_samples(size, is_complex, random, n_samples=3000):
    """Neither centred, symmetric nor circular, so that every term of the cumulant matters."""
    return (
        random_mixing(size, 7, random, is_complex=is_complex) @ random.exponential(size=(7, n_samples)) + 50
    )


@quick
@problems
def test_coordinates_are_orthonormal(size, is_complex, seed):
    coordinates = Coordinates(size, is_complex)
    vectors = np.random.default_rng(seed).standard_normal((2, coordinates.dimension))
    first, second = matrices = coordinates.unpack(vectors)
    np.testing.assert_allclose(coordinates.pack(matrices), vectors)
    assert np.trace(first @ second) == pytest.approx(vectors[0] @ vectors[1])


@quick
@problems
def test_cumulant_is_its_definition(size, is_complex, seed):
    samples = skewed_samples(size, is_complex, np.random.default_rng(seed))
    measured, literal = quadricovariance(samples), literal_cumulant(samples)
    np.testing.assert_allclose(measured.tensor(), literal, atol=1e-9)
    for given_form in (literal, literal.reshape(size**2, size**2)):
        np.testing.assert_allclose(
            Quadricovariance.from_tensor(given_form).matrix, measured.matrix, atol=1e-9
        )


@quick
@problems
def test_a_stream_cut_anywhere_gives_the_same(size, is_complex, seed):
    random = np.random.default_rng(seed)
    samples = skewed_samples(size, is_complex, random)
    streamed = quadricovariance(iter(np.split(samples, np.sort(random.integers(3000, size=5)), axis=1)))
    np.testing.assert_allclose(streamed.matrix, quadricovariance(samples).matrix, atol=1e-8)
    np.testing.assert_allclose(streamed.covariance, np.atleast_2d(np.cov(samples, bias=True)), atol=1e-9)


@quick
@problems
def test_cumulant_is_multilinear(size, is_complex, seed):
    random = np.random.default_rng(seed)
    samples = skewed_samples(size, is_complex, random)
    transform = random_mixing(3, size, random, is_complex=is_complex)
    expected = quadricovariance(transform @ samples).matrix
    np.testing.assert_allclose(quadricovariance(samples).transformed(transform).matrix, expected, atol=1e-8)


def test_flagged_instants_are_left_out():
    samples = skewed_samples(3, True, np.random.default_rng(0))
    flagged = samples.copy()
    flagged[1, 100:700] = np.nan
    expected = quadricovariance(np.delete(samples, np.s_[100:700], axis=1)).matrix
    np.testing.assert_allclose(quadricovariance(flagged).matrix, expected)
    np.testing.assert_allclose(
        quadricovariance(np.ma.array(samples, mask=np.isnan(flagged))).matrix, expected
    )
    flagged[2] = np.nan
    with pytest.raises(InputError, match="flagged throughout"):
        quadricovariance(flagged)


def test_memory_does_not_follow_the_record(tmp_path):
    random = np.random.default_rng(0)
    samples = qam_mixture(random_mixing(3, 2, random), 1_000_000, 10, random)
    np.save(tmp_path / "long.npy", samples)
    foobi(samples[:, :5000])
    tracemalloc.start()
    result = foobi(np.load(tmp_path / "long.npy", mmap_mode="r"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.n_sources == 2
    assert peak < samples.nbytes / 4


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        ([], "no finite samples"),
        ([np.ones(100)], "shape"),
        ([np.ones((2, 100)), np.ones((3, 100))], "differ"),
        ([np.ones((200, 1000))], "memory"),
    ],
)
def test_bad_streams(blocks, cause):
    with pytest.raises(InputError, match=cause):
        quadricovariance(iter(blocks))
