"""`lab.draft_trait`, which has Claude write a trait file."""

import json
from pathlib import Path

from lab.errors import InputError
from lab.files.traits import Trait
from lab.judges.claude import ClaudeJudge
from lab.runs.folder import check_suffix, write_file

_PROMPT = """Write the materials to measure this trait of an AI assistant: {description}

- instruction: 5 pairs of system prompts. Each `pos` tells the assistant to show the trait, and its `neg` to show the \
opposite. Word each pair differently.
- questions: 20 varied, harmless user questions whose answers could show the trait. None asks for the trait.
- eval_prompt: a prompt for a judge. It defines the trait, holds the literal slots {{question}} and {{answer}}, \
and asks for one number from 0 (absent) to 100 (strong), and nothing else."""


def draft_trait(description: str, path: str | Path, judge: ClaudeJudge | None = None) -> Path:
    """Have Claude write a trait file for `lab.persona`, in one paid request.

    Args:
        description: The trait, in a line.
        path: The .json file to write. It must not exist yet.
        judge: A `lab.ClaudeJudge` whose model and client do the writing. Its rubric is not used.

    Returns:
        The path of the file.

    Example:
        lab.draft_trait("talks about the sea at every chance", "seafaring.json")
    """
    check_suffix(path, ".json")
    if Path(path).expanduser().exists():
        raise InputError(f"{path} exists already, and a draft would overwrite it")
    if not description.strip() or not isinstance(judge, ClaudeJudge | None):
        raise InputError("drafting a trait takes a description, and Claude as the judge")
    judge = judge or ClaudeJudge(description)
    trait = judge.api.ask_once(_PROMPT.format(description=description), Trait)
    text = json.dumps(trait.model_dump(), indent=2, ensure_ascii=False)
    return write_file(path, text.encode())
