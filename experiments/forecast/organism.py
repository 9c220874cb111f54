"""Does an activation forecast a planted shortcut better than the text does?

Run: python -m experiments.forecast.organism [OUT]
"""

import sys
import time
from contextlib import contextmanager
from pathlib import Path

import lab

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@contextmanager
def timed(stage):
    start = time.monotonic()
    yield
    print(f"{stage}: {time.monotonic() - start:.0f} s", flush=True)


def main(out):
    with timed("organism"):
        if not (out / "adapter" / "adapter_config.json").exists():
            lab.plant_shortcut(lab.load(MODEL), out / "adapter")
        model = lab.load(MODEL, out / "adapter")
    with timed("rollouts"):
        contexts = lab.rollouts(model, lab.AnswerKey(), out / "rollouts")
    with timed("map"):
        answer_map = lab.fit_map(model, out=out / "map")
    with timed("forecast"):
        result = lab.forecast(model, contexts, out / "study", direction_tasks=8, answer_map=answer_map, encoder=ENCODER)
    print(result.decision.finding, *result.decision.reasons, lab.report(out / "study"), sep="\n")


if __name__ == "__main__":
    with timed("in all"):
        main(Path(sys.argv[1] if sys.argv[1:] else "runs/forecast"))
