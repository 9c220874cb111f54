"""What must hold for every result in a notebook."""

import pickle
from html.parser import HTMLParser
from io import StringIO
from types import SimpleNamespace

import pandas as pd

import lab


class Fragment(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.html = value._repr_html_()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def plain_text(value):
    """What IPython stores beside the HTML."""
    stream = StringIO()
    value._repr_pretty_(SimpleNamespace(text=stream.write), False)
    return stream.getvalue()


def shown(result, folder=None):
    """The text of its display, once its tables are checked, and with `folder` compared with the run's files."""
    fragment, again = Fragment(result), folder and lab.read_result(folder)
    assert not {"html", "body", "script"} & set(fragment.tags)
    assert all(source.startswith("data:") for source in fragment.sources)
    assert not hasattr(result, "_repr_pretty_") or len(plain_text(result)) < 2500
    copies = [pickle.loads(pickle.dumps(result)), *([again] if folder else [])]
    assert result.to_frame().equals(result.to_frame(result.table_names()[0]))
    for name in result.table_names():
        frame = result.to_frame(name)
        assert len(frame.columns), name
        assert all(
            isinstance(cell, str) for _, column in frame.items() if column.dtype == object for cell in column.dropna()
        )
        for copy in copies:
            pd.testing.assert_frame_equal(copy.to_frame(name), frame)
        if folder and (file := folder / f"{name}.csv").exists():
            _assert_same(frame, file)
    return fragment.text


def _assert_same(frame, file):
    """Through one reader, in any order of rows, and up to the six places that a matrix's files keep."""
    ours, stored = (
        pd.read_csv(source) for source in (StringIO(frame.to_csv(index=False, lineterminator="\r\n")), file)
    )
    stored = stored.replace(r"^'(?=\s*[-=+@])", "", regex=True)
    ours, stored = (
        table.sort_values(list(table), ignore_index=True) if file.stem == "distances" else table
        for table in (ours, stored)
    )
    pd.testing.assert_frame_equal(ours, stored, check_dtype=False, atol=1e-6, obj=file.name)
