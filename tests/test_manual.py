"""The generated pages match the code, and the manual's links resolve."""

import re
import runpy

import pytest
from helpers import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]


def to_anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def test_generated_files_are_up_to_date():
    renderers = runpy.run_path(REPOSITORY / "tools/generate_docs.py")["RENDERERS"]
    for path, render in renderers.items():
        assert (REPOSITORY / path).read_text(encoding="utf-8") == render(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in map(to_anchor, headings)
