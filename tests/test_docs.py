"""Every Python block of the manual runs. The blocks of a page share one namespace."""

import re
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import rademacher_torch
from tests.callback import projects

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_snippets_run(page):
    train_loader, val_loader = projects.loaders()
    test_loader = DataLoader(projects.Plain.dataset(40, 3), 16)
    names = {
        "model": projects.Plain(),
        "train_loader": train_loader,
        "val_loader": val_loader,
        "test_loader": test_loader,
    }  # the reader's own
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    defined = {
        name for block in blocks(page) for name in re.findall(r"^(?:def |class )?(\w+)(?: = |\(.*:$|:$)", block, re.M)
    }
    imported = re.findall(r"^from rademacher_torch\S* import (.+)", "".join(blocks(page)), re.M)
    assert imported, "a snippet shows the library at work"
    assert defined | {name for line in imported for name in line.split(", ")} <= names.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text()
    public = [*rademacher_torch.__all__, *rademacher_torch.functional.__all__, *rademacher_torch.losses.__all__]
    assert [name for name in public if not re.search(rf"`(rademacher_torch\.)?{name}[`(]", reference)] == []
