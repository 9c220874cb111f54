"""How the runs of `lab.patch` and `lab.attribute` record their model and their metric."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lab.hooks.metrics import LogitDiff, Metric
from lab.hooks.model import Model
from lab.plugins import name_of
from lab.runs.manifest import ModelRecord, content_hash


class AnswerTokens(NamedTuple):
    """The two sides of a `LogitDiff`, each as a list of token texts or ids."""

    correct: list[str | int]
    incorrect: list[str | int]


def model_record(model: Model, out: str | Path | None) -> ModelRecord:
    """Describe the model. Only a run that is kept needs the checksum, which reads every weight."""
    return model.describe() if out is None else model.record()


def metric_hash(metric: Metric) -> str | None:
    """Hash a `LogitDiff`. A user's function may have changed, so it gets None, which makes a rerun start over."""
    return content_hash(answer_tokens(metric)) if type(metric) is LogitDiff else None


def describe_metric(metric: Metric) -> str:
    """Describe the metric in words that complete the sentence "The metric is ..."."""
    if type(metric) is not LogitDiff:
        return f"the function {name_of(metric)}"
    correct, incorrect = answer_tokens(metric)
    difference = f"the logit of {_name_token(correct[0])} less that of {_name_token(incorrect[0])}"
    if len(set(correct)) == len(set(incorrect)) == 1:
        return difference
    return f"a logit difference, which for the first prompt is {difference}"


def answer_tokens(metric: LogitDiff) -> AnswerTokens:
    return AnswerTokens(_as_token_list(metric.correct), _as_token_list(metric.incorrect))


def _as_token_list(side: Any) -> list[str | int]:
    """Convert one token, or a list, an array or a tensor of them."""
    tokens = np.atleast_1d(np.array(_as_python(side), object)).tolist()
    return [_as_python(token) for token in tokens]


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _name_token(token: str | int) -> str:
    return repr(token) if isinstance(token, str) else f"token {token}"
