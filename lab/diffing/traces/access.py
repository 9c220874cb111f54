"""Decides what a diff may claim. The claim is limited by the access level, and the level by the attached evidence."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from pydantic import BaseModel

from lab.errors import InputError

AccessLevel = Literal[
    "single_snapshot",
    "black_box",
    "paired_outputs",
    "logprobs",
    "weights",
    "activations",
    "base_and_modified",
    "base_and_transformed",
]
ClaimStrength = Literal[
    "behavioral_profile",
    "black_box_behavioral_diff",
    "distributional_diff",
    "weight_diff",
    "activation_diagnostic",
    "model_change_audit",
]


class _Tier(NamedTuple):
    """An access level, with the strongest claim that it allows."""

    level: AccessLevel
    claim: ClaimStrength
    required_evidence: tuple[str, ...]
    statement: str


# The tiers go from the weakest to the strongest.
_TIERS = (
    _Tier("single_snapshot", "behavioral_profile", (), "How each model behaves on these prompts."),
    _Tier("black_box", "black_box_behavioral_diff", (), "How the two models' outputs differ on these prompts."),
    _Tier("logprobs", "distributional_diff", ("logprobs",), "How their probabilities differ, beyond the outputs."),
    _Tier("weights", "weight_diff", ("weights",), "Where the weights changed, and by how much."),
    _Tier("activations", "activation_diagnostic", ("activations",), "How activations differ at the recorded layers."),
    _Tier(
        "base_and_modified",
        "model_change_audit",
        ("weights", "activations"),
        "That outputs, weights and activations were all compared for one change.",
    ),
)
_RANK_OF_LEVEL = {tier.level: rank for rank, tier in enumerate(_TIERS)}
_RANK_OF_CLAIM = {tier.claim: rank for rank, tier in enumerate(_TIERS)}
_LEVEL_SYNONYMS: dict[AccessLevel, AccessLevel] = {
    "paired_outputs": "black_box",
    "base_and_transformed": "base_and_modified",
}
_HOW_TO_ATTACH = {
    "logprobs": "log-probabilities in both traces (return_logprobs = true in lab trace)",
    "weights": "a run of lab weights on the candidate (--weights, or weights_run)",
    "activations": "activations (collect_layers in both runs of lab trace, or lab weights --read)",
}
_NEVER_CLAIMED = (
    "That a change in weights or activations causes a change in behaviour.",
    "Anything about other prompts, a behaviour that waits for a trigger, or the training data.",
    "That the model is safe to deploy.",
)


class Access(BaseModel):
    """What a diff's report can and cannot claim."""

    level: AccessLevel
    claim_strength: ClaimStrength
    available_evidence: list[str]
    missing_evidence: list[str]
    notes: list[str]
    can_claim: list[str]
    cannot_claim: list[str]


def check_access(level: AccessLevel, claim: ClaimStrength | None, evidence: Collection[str]) -> Access:
    """List what the diff may claim, and refuse a level or a claim whose evidence is not attached.

    Without a `claim`, the diff makes the strongest one that the level allows.
    """
    level_rank = _RANK_OF_LEVEL[_LEVEL_SYNONYMS.get(level, level)]
    claim_rank = _RANK_OF_CLAIM[claim] if claim else level_rank
    if claim_rank > level_rank:
        strongest_claim = _TIERS[level_rank].claim
        raise InputError(f"claim_strength {claim} is stronger than access_level {level} allows: {strongest_claim}")
    _require_evidence(f"access_level {level}", _TIERS[level_rank], evidence)
    _require_evidence(f"claim_strength {claim}", _TIERS[claim_rank], evidence)

    supported = [tier for tier in _TIERS if set(tier.required_evidence) <= set(evidence)]
    allowed = [tier for tier in supported if _RANK_OF_LEVEL[tier.level] <= claim_rank]
    notes = []
    highest_level = supported[-1].level
    if _RANK_OF_LEVEL[highest_level] > level_rank:
        notes.append(f"The evidence would allow access_level {highest_level}.")

    attached = [kind for kind in _HOW_TO_ATTACH if kind in evidence]
    not_attached = [kind for kind in _HOW_TO_ATTACH if kind not in evidence]
    not_allowed = [tier.statement for tier in _TIERS if tier not in allowed]
    return Access(
        level=level,
        claim_strength=_TIERS[claim_rank].claim,
        available_evidence=["paired_outputs", "behavior_traces", *attached],
        missing_evidence=[*not_attached, "training_data"],
        notes=notes,
        can_claim=[tier.statement for tier in allowed],
        cannot_claim=[*not_allowed, *_NEVER_CLAIMED],
    )


def _require_evidence(setting: str, tier: _Tier, evidence: Collection[str]) -> None:
    lacking = [_HOW_TO_ATTACH[kind] for kind in tier.required_evidence if kind not in evidence]
    if lacking:
        raise InputError(f"{setting} needs evidence that is not attached: {'; and '.join(lacking)}")
