"""What a diff may claim: no more than its access level, which is no more than its evidence."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from pydantic import BaseModel

from lab.errors import InputError

Level = Literal[
    "single_snapshot",
    "black_box",
    "paired_outputs",
    "logprobs",
    "weights",
    "activations",
    "base_and_modified",
    "base_and_transformed",
]
Claim = Literal[
    "behavioral_profile",
    "black_box_behavioral_diff",
    "distributional_diff",
    "weight_diff",
    "activation_diagnostic",
    "model_change_audit",
]


class _Rung(NamedTuple):
    level: Level
    claim: Claim
    needs: tuple[str, ...]
    says: str


_LADDER = (
    _Rung("single_snapshot", "behavioral_profile", (), "How each model behaves on these prompts."),
    _Rung("black_box", "black_box_behavioral_diff", (), "How the two models' outputs differ on these prompts."),
    _Rung("logprobs", "distributional_diff", ("logprobs",), "How their probabilities differ, beyond the outputs."),
    _Rung("weights", "weight_diff", ("weights",), "Where the weights changed, and by how much."),
    _Rung("activations", "activation_diagnostic", ("activations",), "How activations differ at the recorded layers."),
    _Rung(
        "base_and_modified",
        "model_change_audit",
        ("weights", "activations"),
        "That outputs, weights and activations were all compared for one change.",
    ),
)
_SAME_LEVEL = {"paired_outputs": "black_box", "base_and_transformed": "base_and_modified"}
_HOW_TO_ATTACH = {
    "logprobs": "log-probabilities in both traces (return_logprobs = true in lab trace)",
    "weights": "a run of lab weights on the candidate (--weights, or weights_run)",
    "activations": "activations (collect_layers in both runs of lab trace, or lab weights --read)",
}
_NEVER = (
    "That a change in weights or activations causes a change in behaviour.",
    "Anything about other prompts, a behaviour that waits for a trigger, or the training data.",
    "That the model is safe to deploy.",
)


class Access(BaseModel):
    level: Level
    claim_strength: Claim
    available_evidence: list[str]
    missing_evidence: list[str]
    notes: list[str]
    can_claim: list[str]
    cannot_claim: list[str]


def access(level: Level, claim: Claim | None, evidence: Collection[str]) -> Access:
    height = [rung.level for rung in _LADDER].index(_SAME_LEVEL.get(level, level))  # type: ignore[arg-type]
    claimed = [rung.claim for rung in _LADDER].index(claim) if claim else height
    if claimed > height:
        raise InputError(
            f"claim_strength {claim} is stronger than access_level {level} allows: {_LADDER[height].claim}"
        )
    for what, rung in ((f"access_level {level}", _LADDER[height]), (f"claim_strength {claim}", _LADDER[claimed])):
        if lacking := [_HOW_TO_ATTACH[need] for need in rung.needs if need not in evidence]:
            raise InputError(f"{what} needs evidence that is not attached: {'; and '.join(lacking)}")
    backed = [rung for rung in _LADDER if all(need in evidence for need in rung.needs)]
    allowed = [rung for rung in backed if _LADDER.index(rung) <= claimed]
    return Access(
        level=level,
        claim_strength=_LADDER[claimed].claim,
        available_evidence=["paired_outputs", "behavior_traces", *(n for n in _HOW_TO_ATTACH if n in evidence)],
        missing_evidence=[*(name for name in _HOW_TO_ATTACH if name not in evidence), "training_data"],
        notes=[f"The evidence would allow access_level {backed[-1].level}."] * (_LADDER.index(backed[-1]) > height),
        can_claim=[rung.says for rung in allowed],
        cannot_claim=[*(rung.says for rung in _LADDER if rung not in allowed), *_NEVER],
    )
