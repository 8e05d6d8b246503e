"""The code on the tools' pages runs as printed."""

import re
from pathlib import Path

import pytest

import shardtensor as st

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name):
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL):
        exec(compile(block, "crop.py" if "crop.py" in block else name, "exec"), scope)
    return scope


def test_the_page_on_plans():
    plan, page = run_page("plan.md")["plan"], (DOCS / "plan.md").read_text()
    assert plan.length == 10_000 and str(plan).splitlines()[0] in page


@pytest.mark.filterwarnings("ignore::shardtensor.GatherWarning")
def test_the_pages_on_starting_a_job_and_on_debugging():
    def work():
        scope = run_page("debugging.md")
        return run_page("launching.md")["meshes"].domain.shape, st.draw_layout(scope["pair"]), str(scope["report"])

    shape, picture, report = st.launch(work, 4)[0]
    page = (DOCS / "debugging.md").read_text()
    assert shape == (2, 2) and picture in page
    totals, header, first, *rest = report.splitlines()
    assert re.search(re.sub(r"[\d.]+", r"[\\d.]+", totals), page) and re.search(" +".join(header.split()), page)
    assert first.split()[:3:2] == ["gather", "histc"]
    assert {row.split()[0] for row in rest} == {"stored", "collective"}
