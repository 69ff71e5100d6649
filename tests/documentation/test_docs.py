"""The manual's programs run, and what it quotes is there. A block fenced as `py` is not run."""

import re

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks():
    for page in PAGES:
        for number, (_, source) in enumerate(BLOCK.findall(page.read_text()), 1):
            marks = [pytest.mark.gpu] if source.lstrip().startswith("# Needs a GPU.") else []
            yield pytest.param(source, id=f"{page.name}-{number}", marks=marks)


@pytest.mark.parametrize("source", list(blocks()))
def test_a_block_runs_as_a_program(programs, source, tmp_path):
    # A child's exception does not change its parent's exit status.
    assert "Traceback" not in programs.run_source(source, prefix=("env", "--chdir", tmp_path))


def test_no_block_is_missed():
    assert 0 < len(list(blocks())) == sum(page.read_text().count("```python") for page in PAGES)


def test_the_api_reference_is_current(programs):
    written = programs.run_source(
        (ROOT / "docs/write_api.py").read_text(), env={"PYTHONWARNINGS": "ignore"}
    )
    assert written == (ROOT / "docs/api.md").read_text(), "python docs/write_api.py > docs/api.md"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("C*.md")], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("crates/*/src/**/*.rs"), ROOT / "Makefile"]
    named = {it for file in files for it in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and [it for it in named if not (ROOT / it).exists()] == []


def test_the_tests_that_the_manual_names_exist():
    named = re.findall(r"`([\w/]*test_[\w.]+)`", (ROOT / "docs/internals/tests.md").read_text())
    source = "".join(file.read_text() for file in ROOT.glob("tests/*/test_*.py"))
    missing = [it for it in named if f"def {it}(" not in source]
    assert named and [it for it in missing if not (ROOT / "tests" / it).exists()] == []


def test_the_readme_s_table_is_the_performance_page_s():
    rows = re.findall(r"^(\|.* s \|.* s \|)", (ROOT / "README.md").read_text(), re.MULTILINE)
    figures = (ROOT / "docs/performance.md").read_text()
    assert rows and [row for row in rows if row not in figures] == []


def test_troubleshooting_quotes_real_messages():
    files = [*ROOT.glob("crates/tensorhop*/src/**/*.rs"), *ROOT.glob("python/**/*.py")]
    # Both languages continue a string on the next line.
    source = re.sub(r'\\\n\s*|"\n\s*f?"', "", "".join(file.read_text() for file in files))
    quoted = re.findall(
        r"^### `([^`]+)`$", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE
    )
    quoted.remove("assignment destination is read-only")  # NumPy's
    pieces = [piece.strip(" :") for message in quoted for piece in message.split("…")]
    assert [piece for piece in pieces if piece not in source] == []
