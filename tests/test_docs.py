import re
from pathlib import Path

import numpy as np
import pytest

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_real_options(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    for verb, rest in re.findall(r"^lofarfa (\w+)([^#\n]*)", commands, re.MULTILINE):
        takers = (verb, *VERBS[verb].passes_on)
        known = {flag(name) for taker in takers for name in load(VERBS[taker].settings).names()}
        assert set(re.findall(r"--[a-z][\w-]*", rest.replace("--no-", "--"))) <= known
