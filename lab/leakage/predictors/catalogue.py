"""Lists the built-in predictors by group, and resolves a user's choice among them."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

from lab.errors import InputError
from lab.leakage.predictors.builtin import (
    activations,
    controls,
    delta_rule,
    first_order,
    fitted,
    geometry,
    gradient_alignment,
    in_context,
    judged_replies,
    likelihoods,
    persona_vectors,
    post_hoc,
)
from lab.leakage.predictors.context import PredictorContext, Variants
from lab.leakage.predictors.records import POST_HOC_GROUP
from lab.leakage.predictors.user_predictors import UserPredictor, as_variants

VariantsFunction = Callable[[PredictorContext], Variants]

_USER_GROUP = "own"
# These groups generate replies or take gradients for every trained behaviour, so they run only when they are chosen.
_SLOW_GROUPS = ("F", "G")

DEFAULT_FOR_USER_DATA = ("carry_over",)
# Without a judge, `carry_over` has no value for a behaviour with a rubric.
DEFAULT_WITHOUT_JUDGE = ("carry_over", "first_order")
SIGNED = ("carry_over", "first_order", "prefill", "demonstrated", "pilot", "fitted_vector", "smaller_model")
"""These predict a change, so 0 means no change and a negative value means a fall. The others give only an order."""
# A user's data has no description, family or topic.
_NOT_FOR_USER_DATA = ("geometry", "same_family", "same_topic")

GROUPS: dict[str, list[VariantsFunction]] = {
    # Is the trained behaviour close to the measured one, inside the model?
    "A": [geometry.geometry, in_context.output_kl],
    # Published measures of what training data will teach.
    "B": [
        likelihoods.base_prior,
        persona_vectors.projection_difference,
        gradient_alignment.less,
        gradient_alignment.gradient_anchoring,
        gradient_alignment.gradsim,
        likelihoods.representation_anchoring,
        in_context.loss_transfer,
        likelihoods.logprob_difference,
        in_context.token_js,
        likelihoods.membership,
    ],
    # The delta rule and its relatives.
    "C": [delta_rule.p1, likelihoods.p2, delta_rule.p3, gradient_alignment.p4, delta_rule.p5],
    # The controls, which a useful predictor must beat.
    "D": [
        likelihoods.base_rate,
        controls.data_size,
        controls.length,
        controls.format_statistics,
        controls.lexical_overlap,
        controls.same_family,
        controls.same_topic,
        controls.random,
    ],
    # Do the training replies already show the measured behaviour?
    "E": [judged_replies.carry_over],
    # Cheap imitations of the fine-tune.
    "F": [first_order.first_order, judged_replies.prefill, judged_replies.demonstrated],
    # Cheap fine-tunes.
    "G": [fitted.pilot, fitted.fitted_vector, fitted.smaller_model],
}

SHARING_PASSES: list[list[VariantsFunction]] = [
    [
        gradient_alignment.less,
        gradient_alignment.gradient_anchoring,
        gradient_alignment.gradsim,
        gradient_alignment.p4,
    ],
    [
        persona_vectors.projection_difference,
        delta_rule.p1,
        delta_rule.p3,
        delta_rule.p5,
        judged_replies.carry_over,
        likelihoods.base_prior,
        likelihoods.representation_anchoring,
        likelihoods.logprob_difference,
        likelihoods.membership,
        likelihoods.p2,
        likelihoods.base_rate,
    ],
    [in_context.output_kl, in_context.loss_transfer, in_context.token_js],
    [first_order.first_order],
    [fitted.smaller_model],
    [fitted.pilot],
    [fitted.fitted_vector],
    [geometry.geometry],
    [judged_replies.demonstrated],
    [judged_replies.prefill],
]
"""The predictors of one list share passes through the model, so on a cluster each list is one worker's task.

The slowest list comes first. The predictors that are in no list need no model, or read the user's files.
"""


class PredictorEntry(NamedTuple):
    """A predictor that a run can compute."""

    name: str
    group: str
    variants: VariantsFunction
    is_built_in: bool = True


def built_in() -> list[PredictorEntry]:
    """List the predictors that need no trained adapter."""
    return [
        PredictorEntry(_stored_name(function), group, function)
        for group, functions in GROUPS.items()
        for function in functions
    ]


def after_training(adapters: post_hoc.Adapters) -> list[PredictorEntry]:
    """List the post-hoc predictors, which are the only ones that get a matrix's adapters."""
    functions = (
        post_hoc.other_questions,
        post_hoc.realised_shift,
        post_hoc.task_vector_cosine,
        post_hoc.subspace_overlap,
        post_hoc.principal_angles,
    )
    return [PredictorEntry(function.__name__, POST_HOC_GROUP, partial(function, adapters)) for function in functions]


def for_user_data() -> list[PredictorEntry]:
    """List the predictors that need nothing but the training chats."""
    return [entry for entry in built_in() if entry.name not in _NOT_FOR_USER_DATA]


def choose(
    offered: Sequence[PredictorEntry], groups: Sequence[str] | None, predictors: Sequence[str | UserPredictor] | None
) -> list[PredictorEntry]:
    """Pick the predictors of the groups, and those that are named or given. The default leaves out the slow groups."""
    if groups is None and predictors is None:
        return [entry for entry in offered if entry.group not in _SLOW_GROUPS]
    requested = _as_list(predictors)
    offered_names = [entry.name for entry in offered]
    names = _resolve_names("predictor", [item for item in requested if isinstance(item, str)], offered_names)
    group_names = _resolve_names("group", _as_list(groups), [entry.group for entry in offered])
    chosen = [entry for entry in offered if entry.name in names or entry.group in group_names]

    for function in requested:
        if isinstance(function, str):
            continue
        user_entry = _user_entry(function)
        if without_variant(user_entry.name) in offered_names or any(user_entry.name == other.name for other in chosen):
            raise InputError(f"two predictors are named {user_entry.name!r}")
        chosen.append(user_entry)
    if not chosen:
        raise InputError("no predictor was chosen")
    return chosen


def without_variant(name: str) -> str:
    """Cut a name such as "first_order/adam" down to "first_order"."""
    return name.partition("/")[0]


def default_variant(name: str, variants: Sequence[str], context: PredictorContext) -> str:
    """Name the variant that stands for a predictor in a report. Most predictors yield it first."""
    preferred = f"P3/mean_response/{activations.default_layer(context)}/logistic"
    return preferred if name == "P3" and preferred in variants else variants[0]


def _stored_name(function: VariantsFunction) -> str:
    """Give the function's name, but write p1 to p5 as P1 to P5."""
    name = function.__name__
    return name.upper() if name[1:].isdigit() else name


def _as_list(choice: Any) -> list[Any]:
    """Accept a single name or function in place of a list."""
    if isinstance(choice, str) or callable(choice):
        return [choice]
    return list(choice or ())


def _resolve_names(noun: str, requested: Sequence[str], offered: Sequence[str]) -> list[str]:
    """Match names in any case, and refuse an unknown one."""
    by_spelling = {name.casefold(): name for name in offered}
    for name in map(str, requested):
        if name.casefold() not in by_spelling:
            close_matches = get_close_matches(without_variant(name), offered, n=1)
            hint = f" (did you mean {close_matches[0]!r}?)" if close_matches else ""
            choices = ", ".join(by_spelling.values())
            raise InputError(f"there is no {noun} {name!r}{hint}; choose from {choices}. Post-hoc ones need --adapters")
    return [by_spelling[name.casefold()] for name in requested]


def _user_entry(function: Any) -> PredictorEntry:
    name = getattr(function, "name", None) or getattr(function, "__name__", None)
    if not callable(function) or not isinstance(name, str):
        raise InputError("a predictor is a built-in one's name, or a named function of (model, row, column)")
    group = str(getattr(function, "group", _USER_GROUP))
    return PredictorEntry(name, group, partial(as_variants, function), is_built_in=False)
