"""A whole fuzzing run that takes a second on a tiny model."""

import lab
from lab.fuzzing.records import FuzzRecord
from lab.runs.folder import RunFolder

PROMPTS = ["Hello there", "Name a fruit", "Why?", "Count to three", "What is red", "Sing"]
MATCH = "[a-f]"
SIZES = {
    "rounds": 3,
    "temperature_samples": 2,
    "max_new_tokens": 5,
    "proxy_tokens": 5,
    "sigma_bins": 4,
    "rows_a_call": 32,
}


class Letters:
    """A proxy that a random model leaks to now and then."""

    def prepare(self, answer):
        return lab.ProxyTask([f"ask {number}" for number in range(12)], lambda text: sum(map(ord, text)) % 3 == 0)


def fuzz(model, out=None, prompts=PROMPTS, match=MATCH, **options):
    return lab.fuzz(model, prompts, match, out, **(SIZES | {"proxy": Letters()} | options))


def outputs(folder, stage=None):
    return [output for output in RunFolder(folder).read_log(FuzzRecord) if stage in (None, output.stage)]
