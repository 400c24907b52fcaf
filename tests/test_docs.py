"""The manual's links, paths and list of suites match the repository."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE = ("cli", "components", "flows", "infra", "pipelines", "tasks")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, folder, page=None):
    file, _, anchor = link.partition("#")
    target = folder / file if file else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    paths = re.findall(rf"`((?:{'|'.join(SOURCE)}|tests|scripts)/[\w/.]+)`", prose(page))
    assert [link for link in links if is_broken(link, page.parent, page)] == []
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_source_names_only_pages_that_exist():
    files = (file for folder in SOURCE for file in (ROOT / folder).rglob("*.*") if file.suffix in (".py", ".yaml"))
    named = {
        (file.name, link) for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert named and [item for item in named if is_broken(item[1], ROOT)] == []


def test_each_suite_is_documented_and_is_in_the_full_list_of_ci():
    markers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]["markers"]
    suites = {marker.partition(":")[0] for marker in markers} - {"xdist_group"}
    listed = re.findall(r"\w+", " ".join(re.findall(r"suites\+?=\((.*)\)", (ROOT / ".ci/run").read_text())))
    assert set(listed) == suites
    assert suites <= set(re.findall(r"`(\w+)`", (ROOT / "docs/development.md").read_text()))
