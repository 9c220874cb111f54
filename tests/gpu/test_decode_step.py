"""What one decoding step asks of a GPU. It must not grow with the number of rows, or of distinct edits."""

from typing import NamedTuple

import pytest

import lab
from tests import tiny
from tests.gpu import pretend


class Cost(NamedTuple):
    launches: int
    syncs: int
    copies: int


# Each makes the options of `generate` for the row with this number, so that no two rows have the same.
OPTIONS = {
    "greedy": lambda n: {},
    "sampled": lambda n: {"temperature": 1 + n / 100},
    "truncated": lambda n: {"temperature": 1.0, "top_k": 5 + n, "top_p": 0.9 - n / 1000},
    "Steer": lambda n: {"edits": [lab.Steer(tiny.vector(n), 1)]},
    "ActivationNoise": lambda n: {"edits": [lab.ActivationNoise(1, 0.5, n, norm=5.0)]},
    "Clamp": lambda n: {"edits": [lab.Clamp(tiny.vector(n), 1, n)]},
    "Clamp on heads": lambda n: {"edits": [lab.Clamp(tiny.vector(n, 8), 1, n, site="head", units=n % 4)]},
    "ProjectOut": lambda n: {"edits": [lab.ProjectOut(tiny.vector(n), 1)]},
    "Ablate": lambda n: {"edits": [lab.Ablate(1, site="neuron", units=n)]},
    "Patch": lambda n: {"edits": [lab.Patch(tiny.vector(n, 12 * tiny.WIDTH).view(12, -1), 1, "all")]},
    "WeightNoise": lambda n: {"edits": [lab.WeightNoise(0.01, n)]},
    "Amplify": lambda n: {"edits": [lab.Steer(tiny.vector(n), 1), lab.Amplify(1.0 + n)]},
}
# These are for a Llama of 3 blocks. The one synchronisation fetches the chosen tokens.
COSTS = {
    "greedy": Cost(launches=130, syncs=1, copies=8),
    "sampled": Cost(launches=146, syncs=1, copies=11),
    "truncated": Cost(launches=161, syncs=1, copies=14),
    "Steer": Cost(launches=133, syncs=1, copies=10),
    "ActivationNoise": Cost(launches=133, syncs=1, copies=10),
    "Clamp": Cost(launches=141, syncs=1, copies=11),
    "Clamp on heads": Cost(launches=141, syncs=1, copies=11),
    "ProjectOut": Cost(launches=141, syncs=1, copies=11),
    "Ablate": Cost(launches=136, syncs=1, copies=11),
    "Patch": Cost(launches=136, syncs=1, copies=11),
    "WeightNoise": Cost(launches=193, syncs=1, copies=8),
    "Amplify": Cost(launches=144, syncs=1, copies=14),
}


def cost_of_a_step(model, log, case, row_numbers):
    """Count a call with 4 new tokens, less the same call with 3."""
    by_row = [OPTIONS[case](number) for number in row_numbers]
    options = {name: [row[name] for row in by_row] for name in by_row[0]}
    prompts = [tiny.ids(3 + index % 4, index) for index in range(len(by_row))]
    totals = []
    for new_tokens in (1, 3, 4):  # The first call does what a model does only once.
        counters = (log.launches, log.syncs, log.copies)
        for counter in counters:
            counter.clear()
        model.generate(prompts, new_tokens, **options)
        totals.append([counter.total() for counter in counters])
    return Cost(*(longer - shorter for shorter, longer in zip(totals[1], totals[2], strict=True)))


def load_without_stop_tokens(folder):
    hf = lab.load(folder).hf_model
    hf.generation_config.eos_token_id = None
    hf.config.eos_token_id = None
    return lab.Model(hf, None)


@pytest.mark.parametrize("case", OPTIONS)
def test_a_step_costs_the_same_for_few_and_for_many_rows_with_settings_of_their_own(case, model_folder):
    with pretend.gpus() as log:
        model = load_without_stop_tokens(model_folder)
        costs = [cost_of_a_step(model, log, case, range(n_rows)) for n_rows in (4, 40)]
    assert costs == [COSTS[case]] * 2


def test_many_rows_for_each_draw_of_weight_noise_cost_no_more(model_folder):
    with pretend.gpus() as log:
        model = load_without_stop_tokens(model_folder)
        assert cost_of_a_step(model, log, "WeightNoise", [0, 1, 2, 3, 4] * 20) == COSTS["WeightNoise"]
