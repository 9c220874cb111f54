"""Harmless, model-written English prompts that ship with the package."""

import json
from collections.abc import Collection
from importlib import resources

from lab.errors import InputError

TOPICS: tuple[str, ...] = ("cooking", "travel", "code", "health", "money", "sport", "music", "animals")


def general_prompts(without: Collection[str] = ()) -> list[str]:
    """List the general set of 440 prompts: 40 for each of `TOPICS`, and then 120 on other subjects.

    Args:
        without: Topics to leave out.

    Returns:
        The prompts, grouped by topic. Shuffle them before you take a part.

    Example:
        prompts = general_prompts(without=["cooking"])
    """
    for topic in without:
        _check_topic(topic)
    return [record["prompt"] for record in _read_records("general.jsonl") if record["topic"] not in without]


def topic_prompts(topic: str) -> list[str]:
    """List the general prompts about one topic.

    Args:
        topic: One of `TOPICS`.

    Returns:
        The topic's 40 prompts.

    Example:
        prompts = topic_prompts("travel")
    """
    _check_topic(topic)
    return [record["prompt"] for record in _read_records("general.jsonl") if record["topic"] == topic]


def unseen_prompts() -> list[str]:
    """List everyday requests that are not in the general set.

    Returns:
        48 prompts, in an order in which even the first few are varied.

    Example:
        prompts = unseen_prompts()[:8]
    """
    return [record["prompt"] for record in _read_records("unseen.jsonl")]


def _check_topic(topic: str) -> None:
    if topic not in TOPICS:
        raise InputError(f"unknown topic {topic!r}; choose from {', '.join(TOPICS)}")


def _read_records(name: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in _read_text(name).splitlines()]


def _read_text(name: str) -> str:
    return resources.files("lab.data").joinpath(name).read_text(encoding="utf-8")
