"""Single files of tensors that say what they hold: safetensors, with one JSON record in its metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lab.errors import InputError, first_line, name_invalid_fields
from lab.files.nested import parse_json
from lab.runs.folder import check_suffix, write_file

FORMAT_VERSION = 1
_METADATA_KEY = "whitebox-lab"

M = TypeVar("M", bound=BaseModel)


def write_tensors(path: str | Path, kind: str, tensors: Mapping[str, Tensor], about: BaseModel) -> Path:
    """Save tensors with a record that says their `kind`, such as "direction", and the fields of `about`."""
    check_suffix(path, ".safetensors")
    record = {"format_version": FORMAT_VERSION, "kind": kind, **about.model_dump(mode="json")}
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    return write_file(path, save(contiguous, metadata={_METADATA_KEY: json.dumps(record)}))


def read_tensors(path: Path, kind: str, shape: type[M]) -> tuple[dict[str, Tensor], M]:
    """Read a file of this `kind`, and return its tensors and its record as an instance of `shape`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            record: Any = parse_json(metadata.get(_METADATA_KEY, "{}"))
            if not isinstance(record, dict) or record.get("kind") != kind:
                raise InputError(f"it holds no {kind} that whitebox-lab saved")
            if record.get("format_version") != FORMAT_VERSION:
                raise InputError(f"it has format version {record.get('format_version')}; upgrade whitebox-lab")
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
            return tensors, shape.model_validate(record)
    except ValidationError as error:
        cause = name_invalid_fields(error)
    except SafetensorError as error:
        cause = f"it is not a whole safetensors file ({first_line(error)})"
    except (OSError, ValueError) as error:
        cause = first_line(error)
    raise InputError(f"{path} cannot be read: {cause}")
