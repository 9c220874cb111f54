"""The manual's pages and their fenced blocks.

An HTML comment just above a block tells the tests about that block. Anywhere else, it is about the whole page.

    <!-- needs: ray -->              runs only where that module is installed
    <!-- not run: the reason -->     is compiled or parsed, and no more
    <!-- reader: lab.read_chats -->  a data block goes through that reader

A Python or data block whose first line is a comment such as `# gate.toml` is saved under that name.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_NOTES = ("needs", "not run", "reader")


@dataclass
class Block:
    place: str
    line: int
    language: str
    text: str
    notes: dict[str, str]

    @property
    def file(self):
        named = re.match(r"# ([\w/-]+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def needs(self):
        return self.notes.get("needs", "").replace(",", " ").split()


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text()
        self.tokens = MarkdownIt("commonmark").enable("table").parse(self.text)
        self.blocks, self.notes, above = [], {}, {}
        for token, following in zip(self.tokens, [*self.tokens[1:], None], strict=True):
            if token.type == "fence":
                line = token.map[0] + 1
                self.blocks.append(Block(f"{path.name}:{line}", line, token.info.strip(), token.content, above))
                above = {}
            elif token.type == "html_block":
                above |= self._notes_in(token.content)
                if not (following and following.type in ("fence", "html_block") and following.map[0] == token.map[1]):
                    self.notes, above = self.notes | above, {}
        for block in self.blocks:
            block.notes = self.notes | block.notes

    def _notes_in(self, html):
        notes = dict(re.findall(r"<!--\s*([\w -]+):\s*(.+?)\s*-->", html, re.DOTALL))
        assert set(notes) <= set(_NOTES), f"{self.path.name}: {html.strip()} is none of {_NOTES}"
        return notes


def paths():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
