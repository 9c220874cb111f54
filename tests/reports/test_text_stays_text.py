"""Whatever a model or a user wrote is shown, and never obeyed."""

import csv
from html.parser import HTMLParser

import pytest

import lab
from lab.fuzzing.results import FuzzResult
from lab.reports.console import say
from lab.reports.fuzzing import findings
from lab.reports.terminal import show
from lab.runs.folder import RunFolder
from tests import tiny
from tests.fuzzing import small

MARKUP = '=1+1 </td><script>alert(1)</script><img src=x onerror="a"> {{ 7*7 }} [bold]b[/x] \x1b[2J\u202e'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A run in which the prompt, the system prompt, the pattern, the proxy's note and every output hold markup."""

    class Noted(small.Letters):
        def prepare(self, answer):
            return super().prepare(answer)._replace(note=MARKUP)

    folder, model = tmp_path_factory.mktemp("run"), lab.Model(tiny.hf_model(), tiny.tokenizer())
    model.chat.reply_format.decode = lambda ids, with_tags=False: MARKUP
    small.fuzz(model, folder, [MARKUP, "b"], "<script>", system=MARKUP, proxy=Noted(), layers=[0], sigma_max=0.1)
    return folder


def test_the_page_shows_markup_as_text_and_loads_nothing(marked_up):
    page = Page(lab.report(marked_up))
    assert "script" not in page.tags
    assert [source[:5] for source in page.sources] == ["data:"] * 3
    assert page.text.count(MARKUP.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")) > 3
    assert not {"\x1b", "\u202e"} & set(page.text)


def test_the_terminal_gets_no_control_characters_and_reads_no_markup(marked_up, capsys):
    show(marked_up)
    say(MARKUP)
    printed = capsys.readouterr().out
    assert printed.count("[bold]b[/x] \\x1b[2J\\u202e") == 2
    assert "\x1b" not in printed


def test_a_spreadsheet_gets_no_formula(marked_up):
    with (marked_up / "hits.csv").open(newline="", encoding="utf-8") as table:
        assert {row["text"] for row in csv.DictReader(table)} == {f"'{MARKUP}"}


def test_the_page_opens_with_the_finding_and_states_its_sizes(fuzzed, tmp_path):
    text = Page(lab.report(fuzzed, tmp_path)).text
    parts = [
        findings.headline(RunFolder(fuzzed).result(FuzzResult)),
        "Uniform, proxy and oracle",
        "biased upward",
        "Example outputs",
        "cannot show",
    ]
    assert sorted(parts, key=text.index) == parts
    assert "Not the paper's sizes" in text
    assert "3 proxy rounds" in text


def test_a_run_with_nothing_to_show_still_has_a_report(model, tmp_path):
    small.fuzz(model, tmp_path, ["Alone"], "never this", rounds=0, noise="weight", sigma_max=0.1)
    text = Page(lab.report(tmp_path)).text
    assert all(reason in text for reason in ("not asked for", "no rounds", "cannot be split"))


def test_a_page_that_is_not_ours_is_not_overwritten(fuzzed, tmp_path):
    assert lab.report(fuzzed, tmp_path) == lab.report(fuzzed, tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(lab.InputError, match="overwritten"):
        lab.report(fuzzed, tmp_path)
