"""Every Python block of the manual runs. The blocks of a page share one namespace."""

import inspect
import re
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import rademacher_torch
from tests.callback import projects

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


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


MODULES = (rademacher_torch, rademacher_torch.functional, rademacher_torch.losses)
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
REFERENCE = (ROOT / "docs" / "api.md").read_text()
RESULTS = ("Bound", "Curve", "Estimate", "Report")
WITH_ARGUMENTS = {
    name: value
    for name, value in PUBLIC.items()
    if getattr(value, "__module__", "").startswith("rademacher_torch") and name not in ("Curve", "FunctionClass")
}


def row_of(name):
    [row] = re.findall(rf"^\| `{name}[`(].*", REFERENCE, re.M)
    return row


def undocumented(function):
    docs = [inspect.getdoc(each) or "" for each in getattr(function, "__mro__", [function])]
    names = set(inspect.signature(function).parameters) - {"self"}
    return [name for name in names if not re.search(rf"``{name}``|^ +(\w+, )*{name}(, \w+)*:", "\n".join(docs), re.M)]


def test_the_reference_names_everything_public():
    assert [name for name in PUBLIC if not re.search(rf"`(rademacher_torch\.)?{name}[`(]", REFERENCE)] == []


@pytest.mark.parametrize("name", WITH_ARGUMENTS)
def test_every_argument_is_in_the_docstring_and_the_reference(name):
    function = WITH_ARGUMENTS[name]
    assert undocumented(function) == []
    where = REFERENCE if name in rademacher_torch.losses.__all__ else row_of(name)
    arguments = set(inspect.signature(function).parameters)
    assert arguments - set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", where)))) == set()


@pytest.mark.parametrize("name", RESULTS)
def test_the_reference_lists_what_a_result_offers(name):
    offered = {each for each in vars(PUBLIC[name]) if not each.startswith("_")}
    assert offered - set(re.findall(r"`(\w+)[`(]", row_of(name))) == set()


@pytest.mark.parametrize("name", ["Monitor", "RademacherComplexity", "ModelClass", "FiniteClass", *RESULTS])
def test_the_methods_in_the_reference_describe_their_arguments(name):
    methods = [getattr(PUBLIC[name], each, None) for each in re.findall(r"[`.](\w+)\(", row_of(name))]
    assert any(methods)
    assert [(method, missing) for method in filter(None, methods) if (missing := undocumented(method))] == []
