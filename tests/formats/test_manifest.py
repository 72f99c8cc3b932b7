"""Manifests, and downloads from a server that the test runs itself."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

import lofarfa
from lofarfa import InputError
from lofarfa.formats.inputs import find_inputs
from lofarfa.formats.yaml_file import read_yaml
from lofarfa.settings.common import InputSettings
from tests.formats.cases import NAME, START_S, hermitian, read

PUBLIC = Path(__file__).parents[2] / "data_manifest.yaml"
CONTENT = hermitian(1, 96).tobytes()


def manifest(folder, text, encoding="utf-8"):
    (folder / "m.yaml").write_bytes(text.encode(encoding))
    return folder / "m.yaml"


@pytest.mark.parametrize(
    ("name", "n_files", "label", "frequency_mhz"),
    [
        ("cs501", 27, "CS501 LBA_OUTER", 54.7),
        ("rs509", 1, "RS509 LBA_SPARSE_EVEN", 68.4),
        ("se607", 1, "SE607 LBA_INNER", 60.0),
        ("ie613", 5, "IE613 LBA_INNER", 41.0),
        ("ie613_hba", 1, "IE613 HBA", 119.7),
        ("lv614", 1, "LV614 LBA_INNER", 23.4),
    ],
)
def test_the_public_data_sets_match_their_checksums(real, name, n_files, label, frequency_mhz):
    real(name[:5])
    entry = read_yaml(PUBLIC)["datasets"][name]
    assert all(len(file["sha256"]) == 64 for file in entry["files"])
    assert entry["credit"]
    assert entry["licence"]
    blocks = list(lofarfa.read(PUBLIC, dataset=name))
    assert (len(blocks), blocks[0].array.label) == (n_files, label)
    assert round(blocks[0].frequencies_hz[0] / 1e6, 1) == frequency_mhz
    assert blocks[0].calibrated == ("caltable" in entry)


@pytest.mark.parametrize(
    "start", [NAME, "2020-11-11T17:00:00", "2020-11-11 18:00:00+01:00", "2020-11-11T17:00Z"]
)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_unquoted_numbers_and_times_keep_their_meaning(tmp_path, start, encoding, line_end):
    (tmp_path / "0501" / "día").mkdir(parents=True)
    (tmp_path / "0501" / "día" / "xst.dat").write_bytes(CONTENT)
    lines = ["Datasets:", f"  {NAME}:", "    Folder: 0501", "    FILES: día\\*.dat", "    station: 0501"]
    lines += ["    antenna-set: lba_outer", "    subband: 0300", f"    start: {start}", "    caltable:"]
    block = read(manifest(tmp_path, line_end.join(lines), encoding), dataset=NAME)
    assert (block.array.label, block.times_s[0]) == ("CS501 LBA_OUTER", START_S + 0.5)
    assert block.frequencies_hz[0] == 300 * 195312.5


def test_options_go_before_a_files_settings_and_those_before_the_data_sets(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.dat").touch()
    text = "datasets: {x: {subband: 1, dipoles: [1, 2], files: [a.dat, {name: b.dat, subband: 2}]}}"
    for given, expected in [(None, [1, 2]), (3, [3, 3])]:
        found = find_inputs([manifest(tmp_path, text)], InputSettings(subband=given))
        assert [(own.subband, own.dipoles) for _, own in found] == [(number, "1,2") for number in expected]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no data sets"),
        ("datasets:\n\tx: 1", "not valid YAML"),
        ("datasets: [a, b]", "key: value"),
        ("datasets: {x: {staton: CS002}}", "did you mean 'station'"),
        ("datasets: {x: {subband: 1, Subband: 2}}", "repeats the key"),
        ("datasets: {x: {subband: 1:30}}", "whole number"),
        ("datasets: {x: {download: true}}", "unknown key"),
        ("datasets: {x: {files: absent*.dat}}", "no such file"),
        ("datasets: {x: {files: []}}", "no files"),
        ("datasets: {x: {files: [{name: m.yaml, sha256: 00}]}}", "does not have its sha256"),
    ],
)
def test_mistakes(tmp_path, refusal, text, cause):
    assert cause in refusal("image", manifest(tmp_path, text))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a folder that holds a station file and its sidecar, and the requests made so far."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def log_error(self, *_):
            pass

    (tmp_path / "web").mkdir()
    (tmp_path / "web" / f"{NAME} #1_xst.dat").write_bytes(CONTENT)
    (tmp_path / "web" / f"{NAME} #1_xst.h").write_bytes(b"--xcsubband=120")
    monkeypatch.delenv("LOFARFA_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "web")) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


def downloadable(folder, url, files):
    listed = ", ".join(
        f"{{name: '{name}', sha256: {hashlib.sha256(data).hexdigest()}}}" for name, data in files
    )
    entry = f"folder: x, url: '{url}', station: cs002, mode: 1, files: [{listed}]"
    return manifest(folder, f"root: data\ndatasets: {{x: {{{entry}}}}}")


def test_files_are_fetched_once_and_only_on_request(tmp_path, server, monkeypatch):
    url, requests = server
    path = downloadable(
        tmp_path, url, [(file.name, file.read_bytes()) for file in (tmp_path / "web").iterdir()]
    )
    with pytest.raises(InputError, match="add --download"):
        read(path)
    assert not requests
    monkeypatch.setenv("LOFARFA_DATA", str(tmp_path / "store"))
    for download in (True, True, False):
        assert read(path, download=download).frequencies_hz[0] == 120 * 195312.5
    assert len(requests) == len(list((tmp_path / "store" / "x").iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [(f"{NAME} #1_xst.dat", "was not kept"), ("absent_xst.dat", "404"), ("../up_xst.dat", "no folder")],
)
def test_a_failed_download_leaves_no_file(tmp_path, server, refusal, name, cause):
    assert cause in refusal("image", downloadable(tmp_path, server[0], [(name, b"other")]), "--download")
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
