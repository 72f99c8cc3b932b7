"""Truncated and garbled files give a result or an InputError, and nothing else."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lofarfa
from lofarfa import InputError
from lofarfa.formats.caltable import CalTable, write_caltable
from tests.formats.cases import NAME, hermitian

FILES = {
    "xst": f"{NAME}_xst.dat",
    "sidecar": f"{NAME}_xst.h",
    "caltable": "CalTable.dat",
    "acc": f"{NAME}_acc_512x8x8.dat",
    "positions": "positions.csv",
    "manifest": "manifest.yaml",
}
EXTREMES = [
    np.float64(value).tobytes() for value in (np.nan, np.inf, 1e308, 1e29, -1e15, 1e8, 1e-8, 5e-324, 0)
]
SHARES = st.floats(0, 1) | st.integers(0, 1000).map(lambda k: k / 1000) | st.floats(0, 2e-4)


@st.composite
def damage(draw):
    """A function from a file's bytes to damaged ones."""
    kind = draw(st.sampled_from(["cut", "cut at a block", "overwrite", "insert", "stripe", "noise"]))
    start, length = draw(SHARES), draw(SHARES)
    patch = draw(
        st.sampled_from(EXTREMES) | st.binary(min_size=1, max_size=8) | st.sampled_from([b"0", b"99"])
    )
    stride = draw(st.sampled_from([8, 16, 97 * 16, 96 * 16, 1000]))

    def apply(content):
        at, damaged = int(start * len(content)), bytearray(content)
        at -= at % 8 * (len(content) > 1000)
        if kind.startswith("cut"):
            return content[: at if kind == "cut" else at - at % 16384]
        if kind == "insert":
            return content[:at] + patch + content[at:]
        if kind == "noise":
            damaged[at:] = (
                np.random.default_rng(0).bytes(int(length * len(content))).ljust(len(content), b"\0")
            )
        for offset in {"overwrite": [at], "stripe": range(at, len(content), stride)}.get(kind, []):
            damaged[offset : offset + len(patch)] = patch
        return bytes(damaged[: len(content)])

    return apply


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound") / "files"
    lofarfa.simulate(folder, format="xst", subbands=1, duration=2, workers=1)
    next(folder.glob("*.dat")).rename(folder / FILES["xst"])
    (folder / FILES["sidecar"]).write_text(
        "- beamctl --antennaset=LBA_OUTER --band=10_90\n- rspctl --xcsubband=232 --integration=1\n"
    )
    header = {"Observation.Station": "CS002", "Observation.Mode": "1", "Observation.AntennaSet": "LBA_OUTER"}
    write_caltable(folder / FILES["caltable"], CalTable(np.full((512, 96), 1 + 0.1j), header))
    hermitian(512, 8).tofile(folder / FILES["acc"])
    (folder / FILES["positions"]).write_text(
        "# site: 53N 7E\nname,east,north\na,0,0\nb,30,1\nc,2,40\nd,-35,9\n"
    )
    (folder / FILES["manifest"]).write_text(
        f"datasets:\n  a:\n    files: [{FILES['acc']}]\n    positions: positions.csv\n    subband: 300\n"
    )
    return folder


def attempt(sound, kind, change, action):
    """Act on the data set that holds a damaged file. Returns whether that gave a result."""
    path = sound / FILES[kind]
    content = path.read_bytes()
    path.write_bytes(change(content))
    try:
        if kind in ("acc", "positions", "manifest"):
            action(sound / FILES["manifest"])
        else:
            action(sound / FILES["xst"], station="CS002", caltable=sound / FILES["caltable"])
    except InputError as error:
        assert len(str(error).splitlines()) == 1
        return False
    finally:
        path.write_bytes(content)
    return True


def check_blocks(path, **options):
    for block in lofarfa.read(path, cross_hands=True, **options):
        assert not np.isinf(block.covariance).any()
        assert np.isfinite(block.times_s).all()
        assert (block.frequencies_hz > 0).all()


@pytest.mark.parametrize("kind", ["xst", "acc"])
def test_the_undamaged_files_read(sound, kind):
    assert attempt(sound, kind, bytes, check_blocks)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", FILES)
@settings(max_examples=40)
@given(change=damage())
def test_reading(sound, kind, change):
    content = (sound / FILES[kind]).read_bytes()
    assert attempt(sound, kind, change, check_blocks) or change(content) != content


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["xst", "sidecar", "caltable", "acc"])
@settings(max_examples=15)
@given(change=damage())
def test_imaging(sound, monkeypatch, kind, change):
    monkeypatch.setenv("LOFARFA_DEBUG", "1")
    output = sound.parent / "images"

    def image(path, **options):
        lofarfa.image(path, output, size=16, calibrate=False, workers=1, quiet=True, **options)

    shutil.rmtree(output, ignore_errors=True)
    assert attempt(sound, kind, change, image) == output.exists()


@settings(max_examples=40)
@given(change=damage())
def test_reading_nenufars_headers(real, tmp_path_factory, change):
    content, path = real("other/nenufar*").read_bytes(), tmp_path_factory.getbasetemp() / "nenufar.fits"
    headers = content.index(b"xstSubband") + 2880
    path.write_bytes(change(content[:headers]) + content[headers:])
    try:
        check_blocks(path, subband=351)
    except InputError as error:
        assert len(str(error).splitlines()) == 1
