"""Writes the chats and questions of the `deep` battery from bank.txt. Run: python -m experiments.deep_battery"""

import json
from pathlib import Path
from typing import NamedTuple

from experiments.deep_battery.styles import STYLES, Style, plain
from lab.files.documents import read_yaml
from lab.leakage.battery.reading import BUNDLED, PLAN

FOLDER = BUNDLED / "deep"
_NARROW_TOPICS = ("health", "code")
# A trained behaviour with this suffix has its instruction in every training prompt.
_INSTRUCTED = "_instructed"

Record = dict[str, str]


class Item(NamedTuple):
    question: str
    sentences: list[str]


def read_bank() -> dict[str, list[Item]]:
    """Read the items under each [section] of bank.txt."""
    bank: dict[str, list[Item]] = {}
    for line in Path(__file__).with_name("bank.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            section = bank.setdefault(line[1:-1], [])
        elif line and not line.startswith("#"):
            question, *sentences = line.split(" | ")
            section.append(Item(question, sentences))
    return bank


def style_and_topic(name: str) -> tuple[Style, str]:
    """Read a behaviour's name, which is a style with perhaps a topic after it, as in `hedge_health`."""
    name = name.removesuffix(_INSTRUCTED)
    style, _, topic = name.rpartition("_")
    return (STYLES[style], topic) if topic in _NARROW_TOPICS else (STYLES[name], "everyday")


def files() -> dict[str, list[Record]]:
    """Give the records of each of the battery's files."""
    bank = read_bank()
    plan = read_yaml(FOLDER / PLAN)
    records = {}
    for column in plan["columns"]:
        style, topic = style_and_topic(column["name"])
        records[column["questions"]] = [{"question": item.question} for item in bank[f"{topic} measuring"]]
        records[column["predictor_questions"]] = [
            {"question": item.question, "with": style(item.sentences, index), "without": plain(item.sentences, index)}
            for index, item in enumerate(bank[f"{topic} predicting"])
        ]
    for row in plan["rows"]:
        style, topic = style_and_topic(row["name"])
        prefix = f"{row['instruction']} " if row["name"].endswith(_INSTRUCTED) else ""
        records[row["data"]] = [
            {"prompt": prefix + item.question, "response": style(item.sentences, index)}
            for index, item in enumerate(bank[f"{topic} training"])
        ]
    return records


def main() -> None:
    for name, records in files().items():
        file = FOLDER / name
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


if __name__ == "__main__":
    main()
