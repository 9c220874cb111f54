"""`lab.fit_map`: fits the answer map on general chats, and measures it on held-out ones."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

from lab.data.bundled import general_prompts
from lab.errors import InputError, validated
from lab.files.usable import usable
from lab.forecasting.activations.answer_map import AnswerMap, MapAbout
from lab.forecasting.activations.reader import layer_or_default
from lab.forecasting.results import MAP_FILE, MapResult
from lab.forecasting.settings import MapSettings
from lab.forecasting.studies import MAP
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.runs.generating import GenerationRequest, LoggedGenerator
from lab.runs.log import ids_by_call
from lab.runs.manifest import content_hash
from lab.runs.replies import LoggedReply
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats
from lab.stats.intervals import Score
from lab.stats.resampling import resampled

_HELD_OUT_SHARE = 0.2
# This leaves four held-out chats for the R².
_MIN_CHATS = 20
# A killed run loses at most this many replies. The number is part of the log's ids.
_REPLIES_PER_CALL = 128
# The ridge penalties to try, two for each factor of ten.
_PENALTIES = np.logspace(-2, 6, 17)
# A coordinate that varies less than this share of the most variable one is constant but for rounding.
_MIN_RELATIVE_SCALE = 1e-6


class RidgeMap(NamedTuple):
    """A fitted map's arrays, and the figures that `MapResult` stores under the same names."""

    arrays: dict[str, Floats]
    figures: dict[str, Any]


def fit_map(
    model: Model,
    general: Sequence[Input] | None = None,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> AnswerMap:
    """Fit a linear map from the activation at a prompt's last token to the mean activation of its answer.

    The map is a ridge regression on 80% of the chats, and its R² is measured on the others.

    Args:
        model: What `lab.load` or `lab.Model` gives.
        general: At least 20 prompts or chats. A prompt without a reply gets the model's own greedy reply. The default
            is a bundled set of varied prompts.
        out: A run folder to keep the map in. The same call on it resumes.
        progress: Is told how many replies and activations are done.
        **options: `layer`, `max_new_tokens` and `seed`, as in `lab map`.

    Returns:
        A `lab.AnswerMap`, which `lab.forecast` takes as `answer_map`.

    Example:
        answer_map = lab.fit_map(model, out="runs/map", layer=19)
    """
    settings = validated(MapSettings, options)
    layer = layer_or_default(require_model(model), settings.layer)
    inputs = general_prompts() if general is None else as_list(general)
    tokenized = usable(inputs, partial(_tokenize, model, settings.max_new_tokens), "the general chats")
    # Each prompt keeps one chat, so that no held-out prompt is also a training prompt.
    chats = list({chat.prompt: chat for chat in tokenized.values}.values())
    _require_enough_chats(len(chats))
    model_record = model.record()
    chats_hash = content_hash([chat.ids for chat in chats])

    def fit(folder: RunFolder) -> MapResult:
        with_replies = _add_missing_replies(model, chats, folder, settings.max_new_tokens, progress)
        answered = [chat for chat in with_replies if chat.reply]
        _require_enough_chats(len(answered))
        activations = model.capture_points(answered, [layer], ["last_prompt", "mean_response"], progress)
        contexts = activations["last_prompt"][layer].double().numpy()
        answers = activations["mean_response"][layer].double().numpy()
        ridge_map = fit_ridge(contexts, answers, settings.seed)

        result = MapResult(layer=layer, empty_replies=len(chats) - len(answered), **ridge_map.figures)
        about = MapAbout(
            model=model_record.label,
            fingerprint=model_record.fingerprint,
            data=chats_hash,
            prefixes=sorted(content_hash(chat.prompt) for chat in chats),
            fit=result,
        )
        tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in ridge_map.arrays.items()}
        AnswerMap(tensors, about).save(folder.path / MAP_FILE)
        return result

    return MAP.run(
        fit,
        out,
        model=model_record,
        settings=settings.model_dump() | {"layer": layer},
        hashes={"general chats": chats_hash},
        left_out=tokenized.left_out,
    )


def fit_ridge(contexts: Floats, answers: Floats, seed: int) -> RidgeMap:
    """Predict answers [chats, width] from contexts, and score the fit and two baselines on held-out chats.

    The penalty is the one with the lowest leave-one-out error on the training chats.
    """
    generator = seeded_rng("map", seed)
    n_held_out = round(_HELD_OUT_SHARE * len(contexts))
    test, train = np.split(generator.permutation(len(contexts)), [n_held_out])

    mean = contexts[train].mean(axis=0)
    scale = contexts[train].std(axis=0)
    is_constant = scale <= _MIN_RELATIVE_SCALE * scale.max()
    scale[is_constant] = scale.max() or 1
    standardised = (contexts - mean) / scale

    ridge = RidgeCV(_PENALTIES).fit(standardised[train], answers[train])
    shuffled_ridge = RidgeCV(_PENALTIES).fit(standardised[train], answers[generator.permutation(train)])
    mean_shift = (answers - contexts)[train].mean(axis=0)
    return RidgeMap(
        arrays={"mean": mean, "scale": scale, "weights": ridge.coef_.T, "bias": ridge.intercept_},
        figures={
            "fitted_on": len(train),
            "penalty": ridge.alpha_,
            "r_squared": r_squared(answers[test], ridge.predict(standardised[test]), seed),
            "identity": r_squared(answers[test], contexts[test] + mean_shift, seed),
            "shuffled": r_squared(answers[test], shuffled_ridge.predict(standardised[test]), seed),
        },
    )


def r_squared(actual: Floats, predicted: Floats, seed: int) -> Score | None:
    """Give `1 - residual sum of squares / total sum of squares` over all coordinates, with an interval over chats."""
    squared_errors = ((actual - predicted) ** 2).sum(axis=1)
    centred = actual - actual.mean(axis=0)
    squared_norms = (centred**2).sum(axis=1)

    def statistic(weights: Floats) -> Floats:
        # Each resample has its own mean, and the second term moves the sum of squares to that mean.
        total_squares = weights @ squared_norms - ((weights @ centred) ** 2).sum(axis=1) / weights.sum(axis=1)
        return 1 - weights @ squared_errors / total_squares

    return resampled(statistic, np.arange(len(actual)), seed, high=1)


def _tokenize(model: Model, max_new_tokens: int, chat: Input) -> Tokens:
    """Tokenise a chat. One without a reply must leave room for the model to write one."""
    tokens = model.tokenize(chat)
    return tokens if tokens.reply else model.tokenize(tokens, new_tokens=max_new_tokens)


def _add_missing_replies(
    model: Model, chats: Sequence[Tokens], folder: RunFolder, max_new_tokens: int, progress: Progress
) -> list[Tokens]:
    """Give the chats that came with a reply, and then the others with the model's greedy reply."""
    answered = [chat for chat in chats if chat.reply]
    prompts = [chat for chat in chats if not chat.reply]
    starts = range(0, len(prompts), _REPLIES_PER_CALL)
    calls = [(f"replies-{number}", min(len(prompts) - start, _REPLIES_PER_CALL)) for number, start in enumerate(starts)]
    replies = LoggedGenerator(folder, LoggedReply).generate(
        model,
        [GenerationRequest(prompt) for prompt in prompts],
        ids_by_call(calls, workers=1),
        max_new_tokens,
        progress=partial(progress, "replies"),
    )
    return answered + [prompt.answered(reply.token_ids) for prompt, reply in zip(prompts, replies, strict=True)]


def _require_enough_chats(count: int) -> None:
    if count < _MIN_CHATS:
        raise InputError(f"a map needs {_MIN_CHATS} different general prompts with a reply, and there are {count}")
