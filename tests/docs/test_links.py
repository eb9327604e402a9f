"""Every link between the pages, and every page that the source names, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCED = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """GitHub's: lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields the file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_resolve(page):
    assert not broken_links(page)


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# `run.json`, too\n[x](#runjson-too) [x](#no) [x](b.md) [x](https://a.b/c)")
    assert broken_links(page) == ["a.md#no", "b.md#"]


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {file for file, _ in links(readme)}


def test_the_pages_that_the_source_names_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("trust_jax/**/*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", source))
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]
