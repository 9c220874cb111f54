"""What `help()` shows for each public name: its arguments, its result and an example."""

import inspect
import re

import pytest

from tests.docs.signatures import public, signature

CALLED = {name: item for name, item in public().items() if signature(item)}


def gaps(item):
    text = inspect.getdoc(item) or ""
    if inspect.isclass(item) and "__init__" in vars(item):
        text += f"\n{inspect.cleandoc(item.__init__.__doc__ or '')}"
    declared = inspect.signature(item)
    missing = [
        name
        for name in declared.parameters
        if name != "self" and not re.search(rf"^\s+\**{name}: \S", text, re.MULTILINE)
    ]
    has_result = not inspect.isclass(item) and declared.return_annotation not in (None, "None")
    if has_result and not re.search("^(Returns|Yields):", text, re.MULTILINE):
        missing.append("Returns:")
    if "Example:" not in text:
        missing.append("Example:")
    return missing


@pytest.mark.parametrize("name", CALLED)
def test_a_public_function_documents_its_arguments_its_result_and_an_example(name):
    assert gaps(CALLED[name]) == []


def test_every_other_public_name_has_a_docstring():
    others = {
        name: item for name, item in public().items() if name not in CALLED and not isinstance(item, tuple | dict)
    }
    assert [name for name, item in others.items() if not item.__doc__] == []


def test_a_bare_docstring_is_found_wanting():
    def scale(vector, factor) -> float:
        """Scale a vector.

        Args:
            vector: The vector.
        """

    assert gaps(scale) == ["factor", "Returns:", "Example:"]
