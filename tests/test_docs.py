"""The docs' links lead somewhere, and the flags, variables and files that they name exist."""

import re

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.fast

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_FOLDERS = ("megatron_opdv", "examples", "slurm", "tools")
# Flags of the other programs that the docs' commands run.
FOREIGN_FLAGS = {
    "--fail",
    "--retry",
    "--retry-delay",
    "--retry-connrefused",
    "--partition",
    "--help",
}


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture(scope="module")
def source_text():
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    return "\n".join(path.read_text() for path in paths if path.suffix in (".py", ".sh"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_one_place(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", without_code_blocks(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchors(target).count(anchor) != 1):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_and_variable_is_in_the_source(page, source_text):
    text = page.read_text()
    flags = set(re.findall(r"(?<![\w#-])--[a-z][a-z0-9-]*[a-z0-9](?![\w-])", text)) - FOREIGN_FLAGS
    missing = []
    for name in sorted(flags) + re.findall(r"OPDV_[A-Z_]+", text):
        field_name = name.removeprefix("--").replace("-", "_")
        spellings = rf"""{name}(?![\w-])|\b{field_name}: .*flag\(|name="{field_name}\""""
        if not re.search(spellings, source_text):
            missing.append(name)
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_that_is_named_exists(page):
    names = re.findall(r"(?<![\w/.])\w+/[\w/]+\.(?:py|sh)\b|\btests/[\w/]+(?![\w/.*])", page.read_text())
    folders = (ROOT, ROOT / "megatron_opdv")
    assert [name for name in names if not any((folder / name).exists() for folder in folders)] == []
