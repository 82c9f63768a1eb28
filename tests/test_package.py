import inspect
import re
from annotationlib import Format
from functools import partial
from importlib.metadata import version

import pytest

import rerank
from rerank.extras import import_optional

# Returned by members that only other packages of this project use.
INTERNAL_TYPES = {"BatchState", "CodeBlock", "Segments", "TextTable", "WarningBlock"}
# Python 3.15 prints these with their module.
TYPE_ALIASES = {"Array", "Row", "TextBlock"}


def test_the_version_is_the_installed_one():
    assert rerank.__version__ == version("audience-rerank")


@pytest.mark.parametrize("name", rerank.__all__)
def test_every_returned_type_is_exported(name):
    public = getattr(rerank, name)
    members = [public, *(m for n, m in vars(public).items() if not n.startswith("_"))]
    functions = [getattr(m, "fget", getattr(m, "func", m)) for m in members]
    # Plotly's Figure is imported only for type checking.
    get_hints = partial(inspect.get_annotations, format=Format.FORWARDREF)
    hints = [get_hints(f).get("return") for f in functions if inspect.isfunction(f)]
    if inspect.isclass(public):
        hints += [hint for n, hint in get_hints(public).items() if n[0] != "_"]
    returned_types = set(re.findall(r"rerank\.[\w.]+\.([A-Z]\w+)", str(hints)))
    assert returned_types - INTERNAL_TYPES - TYPE_ALIASES <= set(rerank.__all__)


@pytest.mark.parametrize("name", rerank.__all__)
def test_every_public_function_has_a_signature(name):
    if inspect.isfunction(function := getattr(rerank, name)):
        assert inspect.signature(function).parameters


def test_a_missing_extra_can_be_installed_with_or_without_a_clone():
    with pytest.raises(
        ModuleNotFoundError, match=r'"\.\[delta\]".*: pip install "deltalake[^" ]*"$'
    ):
        import_optional("not_installed", "delta")
