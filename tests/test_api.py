"""Each public name is on one API page, and has an example. The doctests run those."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules, resolve_name

import pytest

import gaussx

DOCS = Path(__file__).parent.parent / "docs"
MODULES = [f"gaussx.{m.name}" for m in iter_modules(gaussx.__path__) if not m.name.startswith("_")]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(import_module, ["gaussx", *MODULES])
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def test_the_pages_list_each_public_name_once():
    pages = "\n".join(page.read_text("utf-8") for page in DOCS.glob("api/*.md"))
    assert sorted(re.findall(r"^::: (\S+)$", pages, re.M)) == sorted(PUBLIC)


def is_record(value):
    return isinstance(value, type) and issubclass(value, tuple)


# A named tuple of results is shown by the example of the function that returns it.
@pytest.mark.parametrize("name", [name for name in PUBLIC if not is_record(PUBLIC[name])])
def test_the_docstring_has_an_example(name):
    # `inspect.getdoc` would accept the docstring of a base class.
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    assert "\nExample:\n" in text, "The site renders an example only under this heading."
    assert doctest.DocTestParser().get_examples(text)


def test_the_table_of_equivalents_uses_names_that_exist():
    table = (DOCS / "equivalents.md").read_text("utf-8").split("\n| Task |")[1].split("\n\n")[0]
    column = " ".join(row.split("|")[2] for row in table.splitlines()[2:])
    names = re.findall(r"[ ]`([\w.]{2,})[(`]", column)
    assert len(names) > 20
    owners = {"q": "gaussx.MultivariateNormal", "K": "gaussx.Operator"}
    for name in names:
        head, dot, rest = name.partition(".")
        resolve_name(owners.get(head, f"gaussx.{head}") + dot + rest)
