"""The reference pages document every key and finding, their examples are valid, and their links resolve."""

import re

import pytest
import yaml

from bundle import load_task
from bundle.task import Task
from site_adapter import Site, load_site
from site_adapter.finding_codes import ACCEPTABLE_CODES, FIXES
from tests.manuals import ROOT, read_code_blocks

DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("examples/**/README.md")]


def read_page(page):
    return page.read_text(encoding="utf-8")


def read_table_rows(page):
    return [line[2:-2].split(" | ") for line in read_page(page).splitlines() if line.startswith("| ")]


def list_schema_keys(model):
    schema = model.model_json_schema()
    return {key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())}


@pytest.mark.parametrize(
    ("model", "pages"), [(Task, ["task", "models"]), (Site, ["site", "sources", "codes", "service"])]
)
def test_every_key_has_a_row_and_an_example(model, pages):
    pages = [DOCS / f"{name}.md" for name in pages]
    documented_keys = {key for page in pages for row in read_table_rows(page) for key in re.findall(r"`(\w+)`", row[0])}
    examples = " ".join(
        example
        for page in pages
        for example in (*read_code_blocks(page, "yaml"), *(row[-1] for row in read_table_rows(page)))
    )
    assert list_schema_keys(model) - documented_keys == set()
    assert list_schema_keys(model) - set(re.findall(r"(\w+):", examples)) == set()


@pytest.mark.parametrize(("name", "load"), [("task", load_task), ("site", load_site)])
def test_the_opening_examples_are_valid(name, load):
    assert "transfusion" in load(yaml.safe_load(read_code_blocks(DOCS / f"{name}.md", "yaml")[0])).outcomes


@pytest.mark.parametrize(
    ("heading", "build_site"),
    [
        ("# site.yaml", lambda example: example),
        (
            "## Sources",
            lambda example: {"tables": {"codes": example | ({"sql": "select 1"} if "database" in example else {})}},
        ),
        ("## Measurements", lambda example: {"measurements": {"urea": example}}),
        ("## Tiers", lambda example: {"capacity": {"high": 1} | example}),
        ("## Neighbours", lambda example: {"edges": example}),
    ],
)
def test_each_example_of_a_site_key_is_valid(heading, build_site, tmp_path):
    section = read_page(DOCS / "site.md").split(f"{heading}\n")[1].split("\n#")[0]
    examples = re.findall(r"(?m)^\| `\w+` \| .* \| `(.*)` \|$", section)
    assert examples
    for example in map(yaml.safe_load, examples):
        (tmp_path / "site.yaml").write_text(yaml.safe_dump({"timezone": "UTC"} | build_site(example)), encoding="utf-8")
        load_site(tmp_path / "site.yaml")


def test_each_finding_is_documented_with_its_fix():
    rows = [(row[0].strip("`"), *row[1:]) for row in read_table_rows(DOCS / "findings.md") if row[0].startswith("`")]
    assert {code: fix for code, _, fix in rows} == FIXES
    assert {code for code, meaning, _ in rows if meaning.endswith("†")} == ACCEPTABLE_CODES


def list_anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", read_page(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_links_and_their_anchors_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_page(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert len(links) > 100
    assert broken == []


def test_pages_that_the_source_names_exist():
    sources = [
        path for package in ("bundle", "site_adapter", "bundle_builder") for path in ROOT.glob(f"{package}/**/*.py")
    ]
    match = {page for source in sources for page in re.findall(r"docs/\w+\.md", read_page(source))}
    assert match
    assert {page for page in match if not (ROOT / page).exists()} == set()


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/(\w+\.md)", read_page(ROOT / "README.md")))
    assert {page.name for page in DOCS.glob("*.md")} - linked == set()
