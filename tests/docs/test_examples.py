"""Every fenced block of the README and the manual. pages.py says how a block declares what it needs."""

import pytest

from tests.docs import examples, formats
from tests.docs.pages import Page, paths

with_examples = pytest.mark.parametrize("path", [p for p in paths() if "```" in p.read_text()], ids=lambda p: p.stem)


@with_examples
def test_names_arguments_and_flags_exist(path):
    examples.check(Page(path))


@with_examples
@pytest.mark.slow
def test_examples_run(path, stage, tmp_path):
    stage(page := Page(path))
    absent = examples.run(page)
    assert not (lacking := formats.undocumented(tmp_path)), f"docs/formats.md does not name {lacking}"
    for module in absent:
        pytest.importorskip(module, reason=f"the page's other examples ran, but one needs {module}")
