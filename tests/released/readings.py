"""Opens what a release stored, and gives what it finds as plain data.

`freeze.py` calls these functions with the release's code and keeps the answers. The tests call them with today's code.
They use only what the manual documents, so that the code behind it is free to change.
A path is relative to the current folder, which is the stored folder or a copy of it.
"""

import json
import re
from pathlib import Path

import torch
from safetensors import safe_open

import lab

METADATA_KEY = "whitebox-lab"
TENSOR_CLASSES = {
    "direction": lab.Direction,
    "probe": lab.Probe,
    "map": lab.AnswerMap,
    "forecaster": lab.Forecaster,
    "weight monitor": lab.WeightMonitor,
}
CHATS = [
    [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "It can be."}],
    [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "No"}],
]


def finished_runs(root):
    """List the run folders under `root` that have a reader, as paths relative to it."""
    folders = [manifest.parent for manifest in root.glob("runs/**/run.json")]
    return sorted(folder.relative_to(root).as_posix() for folder in folders if kind_of_run(folder) != "trace rows")


def kind_of_run(folder):
    return json.loads((Path(folder) / "run.json").read_text())["kind"]


def tensor_files(root):
    """List the tensor files under `root` that stand alone. Shards and a trace's activations are read with their run."""
    files = [file for file in root.rglob("*.safetensors") if metadata_of(file).get("kind") in TENSOR_CLASSES]
    return sorted(file.relative_to(root).as_posix() for file in files)


def metadata_of(file):
    with safe_open(file, "pt") as tensors:
        metadata = tensors.metadata() or {}
    return json.loads(metadata.get(METADATA_KEY, "{}"))


def load_model(adapter=None):
    return lab.load("model", adapter, device="cpu")


def read_run(folder):
    """Open a finished run with the reader that the manual names for its kind."""
    kind = kind_of_run(folder)
    if kind == "gradients":
        return {"gradients": lab.read_gradients(folder).tensor().tolist()}
    if kind == "capture":
        return read_tables(lab.read_activations(folder))
    return read_tables(lab.read_result(folder))


def read_tables(result):
    """Give every table of a result by name, and the columns of the table that `to_frame()` gives by default."""
    return {
        "tables": {name: _columns(result.to_frame(name)) for name in table_names(result)},
        "default_table": dict.fromkeys(map(str, result.to_frame().columns)),
    }


def use_tensor_file(file):
    """Load a tensor file, and apply it to the stored model or to fixed activations."""
    metadata = metadata_of(file)
    kind = metadata["kind"]
    loaded = TENSOR_CLASSES[kind].load(file)
    if kind == "direction":
        return read_tables(loaded)
    if kind == "probe":
        model = load_model()
        scores = {cell: lab.Probe.load(file, cell).score(model, CHATS).tolist() for cell in metadata["cells"]}
        return {"default": loaded.score(model, CHATS).tolist(), "cells": scores}
    if kind == "map":
        return loaded(torch.linspace(-1, 1, loaded.width)).tolist()
    if kind == "forecaster":
        contexts = [{"prompt": "99 watched", "condition": "watched"}, "abc"]
        return loaded.score(load_model(), contexts).tolist()
    # `monitor-N` belongs to change N of the run that it lies in.
    change = int(Path(file).stem.removeprefix("monitor-"))
    adapter = ["adapter", "runs/demo/organism/adapter"][change]
    return [alarm.model_dump() for alarm in loaded.check(load_model(adapter), CHATS)]


def read_pt_direction():
    return read_tables(lab.Direction.load("direction.pt"))


def adapter_logprobs():
    return [row.tolist() for row in load_model("adapter").logprobs(CHATS)]


def read_battery(out):
    """Give the battery's rows and columns as a user's own predictor receives them."""
    rows = {}
    columns = {}

    def note_arguments(model, row, column):
        rows[row.name] = {field: getattr(row, field) for field in ("family", "description", "chats")}
        columns[column.name] = {field: getattr(column, field) for field in ("family", "description", "questions")}
        return len(row.chats)

    lab.predict(load_model(), "battery", out, predictors=[note_arguments])
    return {"rows": rows, "columns": columns}


def predict_from_matrix(out):
    """Run a predictor that reads the stored matrix's adapters."""
    result = lab.predict(load_model(), "battery", out, predictors=["task_vector_cosine"], adapters="runs/matrix")
    return _columns(result.to_frame("predictions"))


def diff_traces():
    result = lab.diff("runs/trace/base.jsonl", "runs/trace/tuned.jsonl", weights="runs/weights")
    return read_tables(result) | {"runtime": result.runtime_evidence_diff.model_dump(mode="json")}


def table_names(result):
    """List a result's tables, which the error for an unknown table names."""
    try:
        result.to_frame("no such table")
    except lab.InputError as error:
        return re.findall(r"\w+", str(error).split("choose from")[1])
    raise AssertionError("A table that does not exist was not refused.")


def _columns(frame):
    """Give a frame as a list of values for each column, with None where a value is missing."""
    plain = frame.astype(object).where(frame.notna(), None)
    return {str(name): column.tolist() for name, column in plain.items()}
