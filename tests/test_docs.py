"""The manual's links, and the Python names that it documents."""

import pkgutil
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = [*CHECKOUT.glob("*.md"), *sorted(CHECKOUT.glob("docs/**/*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_relative_links_resolve_to_a_file_and_heading():
    links = [
        (page, path, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 100
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page, path)
        assert not anchor or anchor in list_anchors(target), (page, path, anchor)


def test_readme_links_to_every_page_of_the_manual():
    readme = (CHECKOUT / "README.md").read_text()
    paths = [page.relative_to(CHECKOUT).as_posix() for page in PAGES]
    manual = [path for path in paths if path.startswith("docs/") and "/datasets/" not in path]
    assert [path for path in manual if f"({path})" not in readme] == []


@pytest.mark.slow
def test_python_api_page_names_importable_objects():
    text = (CHECKOUT / "docs" / "reference" / "python-api.md").read_text()
    names = re.findall(r"`(avgaze\.[\w.]+)`", text)
    assert len(names) > 5
    for name in names:
        assert pkgutil.resolve_name(name), name
