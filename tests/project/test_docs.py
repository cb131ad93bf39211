"""The docs keep up with the code."""

import re

from helpers.harness import ROOT, run

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_every_error_code_is_explained_and_no_other():
    source = "".join(path.read_text() for path in ROOT.glob("crates/*/src/**/*.rs"))
    raised = set(re.findall(r'(?<!tracing::)(?:error!|bail!|Error::new)\(\s*"([a-z0-9-]+)",', source))
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/errors.md").read_text(), re.M)
    assert set(re.findall(r"`([a-z0-9-]+)`", " ".join(rows))) == raised


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())]
    assert len(links) > 50
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page, link)
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (page, link)


def test_the_table_of_families_is_the_registrys():
    table = run("families").stdout.strip()
    assert "| `llama` | Yes |" in table
    assert f"\n\n{table}\n\n" in (ROOT / "docs/models.md").read_text()
