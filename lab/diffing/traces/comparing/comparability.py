"""Decides whether two traces measured the same thing, which a gate needs before it can pass.

The model, the system prompt and the intervention may differ, because they are what a diff tests. The prompts, the
scorers, the length limit and the thinking mode are the measuring instrument, so they must be the same.
"""

from collections.abc import Iterator, Sequence

from lab.diffing.traces.config import OVERALL
from lab.diffing.traces.loaded_trace import Trace
from lab.diffing.traces.scorers import MATCH_RATE

# A message names this many prompts, and counts the rest.
_MAX_NAMED = 3


def prompt_mismatches(baseline: Trace, candidate: Trace, category: str = OVERALL) -> Iterator[str]:
    """Describe the prompts of a category that one trace lacks, or asks in other words."""
    for side, trace, other in (("candidate", candidate, baseline), ("baseline", baseline, candidate)):
        expected = _prompt_ids(other, category)
        absent = [name for name in expected if name not in trace.prompts]
        if absent:
            examples = _name_some(absent)
            yield f"the {side} lacks {len(absent):,} of the other trace's {len(expected):,} prompts ({examples})"

    reworded = []
    for name in _shared_ids(baseline, candidate, category):
        before = baseline.prompts[name].text_hashes
        after = candidate.prompts[name].text_hashes
        if before and after and before != after:
            reworded.append(name)
    if reworded:
        yield f"the text differs for {len(reworded):,} of the prompts ({_name_some(reworded)})"


def setting_mismatches(baseline: Trace, candidate: Trace) -> Iterator[str]:
    """Describe the generation settings that differ. Only a trace that names its model states them."""
    before = baseline.conditions
    after = candidate.conditions
    if before["max_tokens"] and after["max_tokens"] and before["max_tokens"] != after["max_tokens"]:
        yield _both_sides("max_tokens is", ", ".join(before["max_tokens"]), ", ".join(after["max_tokens"]))

    # A model that cannot think and a model whose thinking is switched off both answer at once.
    thinking_before = "on" if "on" in before["thinking"] else "off"
    thinking_after = "on" if "on" in after["thinking"] else "off"
    if before["fingerprint"] and after["fingerprint"] and thinking_before != thinking_after:
        yield _both_sides("thinking is", thinking_before, thinking_after)


def scoring_mismatches(baseline: Trace, candidate: Trace, metric: str, category: str = OVERALL) -> Iterator[str]:
    """Describe how the two traces scored one metric differently."""
    if metric not in baseline.metrics or metric not in candidate.metrics:
        return
    before = baseline.scorer_of(metric)
    after = candidate.scorer_of(metric)
    if before != after:
        yield _both_sides("the scorer is", before or "another tool", after or "another tool")

    if metric == MATCH_RATE:
        shared = _shared_ids(baseline, candidate, category)
        changed = [name for name in shared if baseline.prompts[name].expected != candidate.prompts[name].expected]
        if changed:
            yield f"expected_behavior differs for {len(changed):,} of the prompts ({_name_some(changed)})"


def unverified_judge(baseline: Trace, candidate: Trace, metric: str) -> Iterator[str]:
    """Describe a judge that has no version. Its name is not enough, because an edited judge keeps its name."""
    if metric in baseline.unversioned_metrics | candidate.unversioned_metrics:
        yield (
            f"the judge of {metric} has no version, so it may have changed between the traces "
            "(set judge.version = 1, and trace both models again)"
        )


def count_unverified_prompts(baseline: Trace, candidate: Trace) -> int:
    """Count the shared prompts for which a trace has neither the text nor its hash."""
    shared = _shared_ids(baseline, candidate, OVERALL)
    return sum(not (baseline.prompts[name].text_hashes and candidate.prompts[name].text_hashes) for name in shared)


def _prompt_ids(trace: Trace, category: str) -> list[str]:
    return [name for name, prompt in trace.prompts.items() if category in (OVERALL, prompt.category)]


def _shared_ids(baseline: Trace, candidate: Trace, category: str) -> list[str]:
    return [name for name in _prompt_ids(baseline, category) if name in candidate.prompts]


def _name_some(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MAX_NAMED])
    return f"{listed} and others" if len(names) > _MAX_NAMED else listed


def _both_sides(subject: str, before: str, after: str) -> str:
    return f"{subject} {before} in the baseline and {after} in the candidate"
