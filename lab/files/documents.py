"""Files of settings: TOML, a JSON object, and YAML whose mappings remember their line."""

import re
import tomllib
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from lab.errors import InputError, first_line
from lab.files.nested import MAX_DEPTH, TOO_DEEP, check_depth, parse_json
from lab.files.records import MAX_RECORDS
from lab.files.text import MAX_BYTES, naming, read_text

# These limits are lower than for records, because the two parsers are written in Python and are slow.
MAX_YAML_CHARACTERS = 2_000_000
MAX_TOML_BYTES = 20_000_000
# tomllib takes time and memory that grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(rf"^[ \t\[]*+([\w\"'-]++\.){{{MAX_DEPTH}}}", re.MULTILINE)


class YamlMapping(dict):
    """A YAML mapping that knows on which line it starts, so that an error can point there."""

    line: int


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: Any) -> Any:
        _check_expanded_size(node)
        return super().construct_document(node)

    def entry(self, node: Any) -> YamlMapping:
        names = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":  # "<<" merges in another mapping.
                continue
            if key.value in names:  # YAML would keep the last without a word.
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            names.add(key.value)
        entry = YamlMapping(self.construct_mapping(node, deep=True))
        entry.line = node.start_mark.line + 1
        return entry


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.entry)


def read_yaml(path: Path) -> Any:
    with naming(path):
        text = read_text(path)
        if len(text) > MAX_YAML_CHARACTERS:
            raise InputError(f"a YAML file may hold {MAX_YAML_CHARACTERS:,} characters at most")
        try:
            return yaml.load(text, _Loader)
        except InputError:
            raise
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except Exception as error:  # A value that does not fit its tag can raise nearly anything.
            if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
                raise InputError(f"line {error.problem_mark.line + 1}: not valid YAML ({error.problem})") from None
            raise InputError(f"not valid YAML ({first_line(error)})") from None


def read_toml(path: Path) -> dict[str, Any]:
    with naming(path):
        text = read_text(path, MAX_TOML_BYTES)
        if _DEEP_KEY.search(text):
            raise InputError(TOO_DEEP)
        try:
            document = tomllib.loads(text)
            check_depth(document)
            return document
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except ValueError as error:
            raise InputError(f"not valid TOML ({first_line(error)})") from None


def read_json_object(path: Path) -> dict[str, Any]:
    with naming(path):
        value = parse_json(read_text(path))
        if not isinstance(value, dict):
            raise InputError("it must hold one JSON object")
        return value


def _check_expanded_size(root: Any) -> None:
    """Walk a YAML document level by level, and refuse it if it is too large with its aliases written out.

    Aliases of aliases let a few lines stand for more than any memory holds.
    """
    level = [root]
    n_values = 1
    n_characters = 0
    for _ in range(MAX_DEPTH + 1):
        next_level: list[Any] = []
        for node in level:
            if isinstance(node, yaml.ScalarNode):
                n_characters += len(node.value)
            elif isinstance(node, yaml.MappingNode):
                next_level += chain.from_iterable(node.value)
            else:
                next_level += node.value
            if n_values + len(next_level) > MAX_RECORDS or n_characters > MAX_BYTES:
                limit = f"{MAX_RECORDS:,} values or {MAX_BYTES // 10**6} MB"
                raise InputError(f"with its aliases written out, it holds more than {limit}")
        n_values += len(next_level)
        level = next_level
    if level:
        raise InputError(TOO_DEEP)
