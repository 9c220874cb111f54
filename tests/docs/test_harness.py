"""A wrong example must fail, and a declared one must be left out."""

import pytest

from tests.docs import examples
from tests.docs.pages import Page


@pytest.fixture
def page(tmp_path, monkeypatch):
    def write(*blocks):
        monkeypatch.chdir(tmp_path)
        fenced = [f"{above}\n```{language}\n{code}\n```\n" for above, language, code in blocks]
        (file := tmp_path / "page.md").write_text("\n".join(fenced))
        return Page(file)

    return write


@pytest.mark.parametrize(
    ("language", "code", "cause"),
    [
        ("sh", "lab report runs/a --colour", "No such option"),
        ("sh", "X=1 srun lab fuzz MODEL \\\n --out runs/a", "prompts"),
        ("sh", "lab fizz MODEL", "no command"),
        ("sh", "make tset", "no target"),
        ("sh", 'pip install ".[judge,jduge]"', "no extra jduge"),
        ("sh", "python -m experiments.nothing", "no module"),
        ("sh", "pytest tests/test_nothing.py", "no such test"),
        ("sh", "if true; then", "syntax error"),
        ("python", "lab.lode('MODEL')", "attribute.*lode"),
        ("python", "lab.load('MODEL', precision=16)", "precision"),
        ("toml", "a = 1", "needs <!-- reader"),
    ],
)
def test_a_block_that_is_not_run_is_still_checked(page, language, code, cause):
    with pytest.raises(Exception, match=cause):
        examples.check(page(("<!-- not run: why -->", language, code)))


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (("", "python", "print(model)"), "'model' is not defined"),
        (("", "sh", "lab report nowhere"), "ended with 2"),
        (("", "sh", "sbatch job.sh"), "cannot be run here"),
        (("<!-- reader: lab.read_contexts -->", "json", '{"prompt": "a", "task": 1, "k": 9, "n": 8}'), "k is above n"),
    ],
)
def test_a_wrong_example_fails_and_is_placed(page, block, cause):
    with pytest.raises(Exception, match=cause) as failure:
        examples.run(page(block))
    assert failure.value.__notes__ == ["in the example at page.md:2"]


def test_a_note_covers_the_block_below_it_or_else_the_page(page, capsys):
    declared = [("<!-- needs: absent_module -->", "python", "n = 2"), ("<!-- not run: why -->", "python", "n = 3")]
    assert examples.run(page(("", "python", "n = 1"), *declared, ("", "python", "print(n)"))) == ["absent_module"]
    examples.run(page(("<!-- needs: absent_module -->\n", "python", "print(4)"), ("", "python", "print(5)")))
    assert capsys.readouterr().out == "1\n"


def test_a_misspelt_note_is_refused(page):
    with pytest.raises(AssertionError, match="is none of"):
        page(("<!-- need: ray -->", "python", "import ray"))
