import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from lofarfa.cli import main
from lofarfa.settings.base import flag
from lofarfa.verbs import VERBS, load

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_api_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL):
        exec(code, names)
    assert not names["outcome"].failures
    assert np.nanmax(names["images"]) > 10 * np.nanstd(names["images"])


def test_the_guide_shows_what_it_says(real, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(real("cs501"), "data/cs501")
    shutil.copytree(ROOT / "pipeline", "pipeline")
    shutil.copy(ROOT / "data_manifest.yaml", ".")
    commands = re.findall(
        r"^lofarfa (.* (?:-o|--dataset) .*)", (ROOT / "docs/guide.md").read_text(), re.MULTILINE
    )
    for line in commands[:-1]:  # the recipes have tests of their own
        assert main(shlex.split(line.replace(" --download", ""))) == 0, line
    said = capfd.readouterr().err
    assert "load this table" in said and "swapped: RCU 24, RCU 25" in said
    sources = Table.read("results/sky/sources.ecsv")
    assert {"Cas A", "Cyg A"} <= set(sources["source"][sources["flux"] > 5 * sources["flux_error"]])
    strongest = Table.read("results/where/emitters.ecsv")[0]
    assert (round(strongest["azimuth"]), round(strongest["frequency"] / 1e6, 1)) == (143, 68.4)


def anchors(page):
    """Those that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_real_options(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    for verb, rest in re.findall(r"^lofarfa (\w+)([^#\n]*)", commands, re.MULTILINE):
        takers = (verb, *VERBS[verb].passes_on)
        known = {flag(name) for taker in takers for name in load(VERBS[taker].settings).names()}
        assert set(re.findall(r"--[a-z][\w-]*", rest.replace("--no-", "--"))) <= known
