"""Fits the context-to-answer map on general chats, and measures it on others."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

from lab.data.bundled import general_prompts
from lab.errors import InputError, validated
from lab.files.usable import usable
from lab.forecasting.answer_map import AnswerMap, MapAbout
from lab.forecasting.reading import usual_layer
from lab.forecasting.records import MAP, MapResult, MapSettings
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.progress import Progress, in_parts, silent
from lab.runs.folder import RESULT, writing
from lab.runs.log import Log
from lab.runs.manifest import Manifest, content_hash
from lab.runs.replies import LoggedReply, reply_fields
from lab.seeds import stream
from lab.stats.rates import Floats
from lab.stats.resampling import resampled
from lab.stats.scores import Score

_FEWEST_CHATS, _HELD_OUT, _ROWS_A_UNIT = 20, 0.2, 128
_PENALTIES = np.logspace(-2, 6, 17)


def fit_map(
    model: Model,
    general: Sequence[Input] | None = None,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> AnswerMap:
    """A chat with no reply gets the model's own. `options` are layer, max_new_tokens and seed."""
    settings = validated(MapSettings, options)
    layer = usual_layer(require_model(model), settings.layer)

    def with_room_for_a_reply(chat: Input) -> Tokens:
        tokens = model.tokenize(chat)
        return tokens if tokens.reply else model.tokenize(tokens, new_tokens=settings.max_new_tokens)

    fitting = usable(
        general_prompts() if general is None else as_list(general), with_room_for_a_reply, "the general chats"
    )
    # One chat a prompt, so that no held-out prompt was trained on.
    chats = list({tokens.prompt: tokens for tokens in fitting.values}.values())
    _require_enough(len(chats))
    record, data = model.record(), content_hash([chat.ids for chat in chats])
    manifest = Manifest(
        kind="map",
        settings=settings.model_dump() | {"layer": layer},
        model=record,
        inputs={"general chats": data},
        left_out=fitting.left_out,
    )
    with writing(out, manifest, files=[MAP]) as folder:
        if not (folder.path / RESULT).exists():
            answered = _with_replies(model, chats, Log(folder, LoggedReply), settings.max_new_tokens, progress)
            _require_enough(len(said := [chat for chat in answered if chat.reply]))
            read = model.capture_points(said, [layer], ["last_prompt", "mean_response"], progress)
            contexts, answers = (by_layer[layer].double().numpy() for by_layer in read.values())
            tensors, figures = fit_ridge(contexts, answers, settings.seed)
            result = MapResult(layer=layer, empty_replies=len(chats) - len(said), **figures)
            prefixes = sorted(content_hash(chat.prompt) for chat in chats)
            about = MapAbout(
                model=record.label, fingerprint=record.fingerprint, data=data, prefixes=prefixes, fit=result
            )
            AnswerMap({n: torch.tensor(t, dtype=torch.float32) for n, t in tensors.items()}, about).save(
                folder.path / MAP
            )
            folder.write_result(result)
        return AnswerMap.from_run(folder)


def fit_ridge(contexts: Floats, answers: Floats, seed: int) -> tuple[dict[str, Floats], dict[str, Any]]:
    """The penalty has the least leave-one-out error on the training chats. The held-out ones never enter the map."""
    draws = stream("map", seed)
    test, train = np.split(draws.permutation(len(contexts)), [round(_HELD_OUT * len(contexts))])
    mean, scale = contexts[train].mean(0), contexts[train].std(0)
    scale[scale <= 1e-6 * scale.max()] = scale.max() or 1
    inputs = (contexts - mean) / scale
    ridge, shuffled = (RidgeCV(_PENALTIES).fit(inputs[train], answers[p]) for p in (train, draws.permutation(train)))
    score = partial(r_squared, answers[test], seed=seed)
    return {"mean": mean, "scale": scale, "weights": ridge.coef_.T, "bias": ridge.intercept_}, {
        "fitted_on": len(train),
        "penalty": ridge.alpha_,
        "r_squared": score(ridge.predict(inputs[test])),
        "identity": score(contexts[test] + (answers - contexts)[train].mean(0)),
        "shuffled": score(shuffled.predict(inputs[test])),
    }


def r_squared(actual: Floats, predicted: Floats, seed: int) -> Score | None:
    """Over all coordinates together."""
    errors, centred = ((actual - predicted) ** 2).sum(1), actual - actual.mean(0)
    squares = (centred**2).sum(1)

    def statistic(weights: Floats) -> Floats:
        return 1 - weights @ errors / (weights @ squares - ((weights @ centred) ** 2).sum(1) / weights.sum(1))

    return resampled(statistic, np.arange(len(actual)), seed, high=1)


def _with_replies(
    model: Model, chats: Sequence[Tokens], log: Log[LoggedReply], max_new_tokens: int, progress: Progress
) -> list[Tokens]:
    def answer(asked: Sequence[Tokens], ids: list[str]) -> list[LoggedReply]:
        rows = model.generate(asked, max_new_tokens)
        return [LoggedReply(id=name, **reply_fields(row)) for name, row in zip(ids, rows, strict=True)]

    answered = [chat for chat in chats if chat.reply]
    parts = in_parts([chat for chat in chats if not chat.reply], _ROWS_A_UNIT, partial(progress, "replies"))
    for number, part in enumerate(parts):
        replies = log.unit(f"replies-{number}", len(part), partial(answer, part))
        answered += [chat.answered(reply.token_ids) for chat, reply in zip(part, replies, strict=True)]
    return answered


def _require_enough(count: int) -> None:
    if count < _FEWEST_CHATS:
        raise InputError(f"a map needs {_FEWEST_CHATS} different general prompts with a reply, and there are {count}")
