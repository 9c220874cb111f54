import pytest

from tests.docs.signatures import PAGE, faults, updated

LINE = "| `lab.read_chats(path, column=None)` |"


def test_the_reference_has_every_public_name_with_its_signature():
    found = faults(PAGE.read_text())
    assert not found, "\n".join(["run `python -m tests.docs.signatures`, or in docs/reference.md:", *found])


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        ("| `lab.read_chats(path)` |", f"change to: {LINE}"),
        ("| |", f"add: {LINE}"),
        ("| `lab.read_cats(path)` |", "remove lab.read_cats"),
    ],
)
def test_a_fault_says_what_the_line_should_be(changed, fault):
    text = PAGE.read_text().replace(LINE, changed)
    assert any(found.startswith(fault) for found in faults(text))
    assert LINE in updated(text)
