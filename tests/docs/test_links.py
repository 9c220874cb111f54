import pytest

from tests.docs.links import broken
from tests.docs.pages import paths


@pytest.mark.parametrize("path", paths(), ids=lambda path: path.stem)
def test_links_and_anchors_resolve(path):
    assert broken(path) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    good, bad = ["#the-top-1", "b.md#labx-and-y", "https://example.org/#z"], ["#top", "b.md#the-top", "c.md"]
    (tmp_path / "b.md").write_text("# `lab.x` and y\n\n```sh\n# The top\n```\n")
    (page := tmp_path / "a.md").write_text("# The top\n# The top\n" + " ".join(f"[a]({to})" for to in good + bad))
    assert broken(page) == bad
