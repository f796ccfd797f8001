import re
import runpy
from dataclasses import fields

import pytest
from helpers import ROOT, create_llama, create_sequences, flatten_parameters
from transformers import default_data_collator

from benchmarks import tables
from hf_specprec import SpecPrecConfig

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_trains_with_specprec(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, dataset = create_llama(), create_sequences(8)
    (tmp_path / "snippet.py").write_text(SNIPPETS[name], encoding="utf-8")
    runpy.run_path(
        "snippet.py", {"model": model, "dataset": dataset, "batch": default_data_collator(dataset)}, "snippet"
    )
    assert "SpecPrec, preset" in capsys.readouterr().out
    assert not flatten_parameters(model).equal(flatten_parameters(create_llama()))


def test_every_option_is_documented_with_its_default():
    page = (ROOT / "docs/options.md").read_text(encoding="utf-8")
    for option in fields(SpecPrecConfig):
        assert f"| `{option.name}` | `{getattr(SpecPrecConfig(), option.name)}` |" in page


def test_published_tables_match_the_saved_results():
    for page, expected in tables.format_tables_by_page().items():
        text = (ROOT / page).read_text(encoding="utf-8")
        for table in expected:
            assert table in text, page


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
