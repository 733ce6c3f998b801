import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


# The tutorial's first fit fails a check on purpose.
MARKS = {"tutorial.md": [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Failed check .even")]}


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=MARKS.get(page.name, [])) for page in PAGES],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_manual_samples_run(page, tmp_path, monkeypatch):
    """The samples make their own assertions, and a warning is an error."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), names)
    assert names["fit"].converged
