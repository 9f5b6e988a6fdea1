"""The tree stays easy to read: short pages whose links and paths are real, and small folders."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = ("benchmarks", "examples", "itfs", "kernels", "launcher", "templates", "tests")
SOURCE_SUFFIXES = {".py", ".h", ".c", ".cpp", ".cu", ".jinja"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_no_page_is_over_16_kb():
    assert [page for page in PAGES if page.stat().st_size > 16_000] == []


def test_every_link_leads_to_a_file_and_its_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_every_path_that_a_page_names_exists():
    path = re.compile(rf"`((?:{'|'.join(FOLDERS)})/[a-z0-9_./]*)`")  # capitals mark a placeholder
    named = {(page.name, name) for page in PAGES for name in path.findall(page.read_text())}
    assert named and sorted(entry for entry in named if not (ROOT / entry[1]).exists()) == []


def test_no_folder_holds_more_than_16_source_files():
    sources = (file for folder in FOLDERS for file in (ROOT / folder).rglob("*"))
    counts = Counter(file.parent for file in sources if file.suffix in SOURCE_SUFFIXES)
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_templates_holds_only_templates():
    assert {file.suffix for file in (ROOT / "templates").iterdir()} == {".jinja"}
