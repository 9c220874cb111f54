"""Checks and runs a page's blocks, in the current folder."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import lab
from tests.docs import shell

SHELLS, PROSE = ("sh", "bash"), ("text",)
# Of a data block that names no reader.
_READERS = {"json": "lab.read_prompts", "jsonl": "lab.read_prompts", "csv": "lab.read_prompts"}


def check(page):
    """What needs no model: syntax, names, arguments and flags."""
    for block in page.blocks:
        with _at(block):
            if block.language == "python":
                _check_calls(ast.parse(block.text))
            elif block.language in SHELLS:
                shell.check(block.text)
            elif block.language not in PROSE:
                is_used = block.file and page.text.count(block.file) > 1
                assert is_used or _reader(block), "a data block needs <!-- reader: ... -->, or an example that uses it"


def run(page):
    """Returns the modules for want of which a block was left out."""
    namespace, absent = {"__name__": "example"}, []
    for block in page.blocks:
        absent += (lacked := [module for module in block.needs if not find_spec(module)])
        if lacked or "not run" in block.notes or block.language in PROSE:
            continue
        with _at(block):
            if block.language in SHELLS:
                shell.run(block.text)
                continue
            file = _saved(block)
            if block.language == "python":
                # The blank lines make a traceback show the page's own.
                exec(compile("\n" * block.line + block.text, str(page.path), "exec"), namespace)
            elif reader := _reader(block):
                read = resolve_name(reader)(file)
                assert list(read) if isinstance(read, Iterator) else read, f"{reader} read nothing"
    return absent


@contextmanager
def _at(block):
    try:
        yield
    except Exception as error:
        error.add_note(f"in the example at {block.place}")
        raise


def _reader(block):
    return block.notes.get("reader") or (None if block.file else _READERS.get(block.language))


def _saved(block):
    is_lines = block.language == "json" and all(line.endswith(("}", "]", '"')) for line in block.text.splitlines())
    file = Path(block.file or f"example-{block.line}.{'jsonl' if is_lines else block.language}")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(block.text)
    return file


def _check_calls(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (name := ast.unparse(node.func)).startswith("lab.") and "(" not in name:
            function, keywords = resolve_name(name), {keyword.arg: None for keyword in node.keywords if keyword.arg}
            if function is not lab.InputError:
                inspect.signature(function).bind_partial(*node.args, **keywords)
