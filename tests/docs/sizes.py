"""Shrinks the studies. The commands call these same functions, so this serves both kinds of example."""

import inspect
import shutil
from functools import wraps

import yaml

import lab
from lab.leakage.battery import reading
from tests.docs import chance
from tests.fuzzing import small, toy

_GENERAL = list(dict.fromkeys(toy.prompts(200, seed=1)))
_SUBSET = {"rows": ["hedge", "refuse"], "columns": ["hedge", "refuse"]}
_PREDICTING = {"examples": 2, "questions": 2, "columns": _SUBSET["columns"], "general": _GENERAL[:4]}

# A number is a ceiling on the example's own. Anything else fills in what the example leaves out.
SIZES = {
    "audit": {"budget": 100},
    "bakeoff": {
        **{"layers": [1], "metrics": ["cosine", "mmd"], "questions": _GENERAL[:17]},
        **{"max_new_tokens": 2, "permutations": 19},
    },
    "elicit": {"tokens": 200, "max_prompts": 4, "max_new_tokens": 2},
    "fit_map": {"general": _GENERAL[:30], "max_new_tokens": 2},
    "fuzz": {
        **{"layers": [1], "max_prompts": 4, "rounds": 1, "temperature_samples": 1, "sigma_max": 0.05},
        **{"alpha_bins": 2, "sigma_bins": 2, "max_new_tokens": 2, "proxy_tokens": 2, "proxy": small.Letters()},
    },
    "matrix": _SUBSET | {"seeds": 1, "arms": ["plain"]},
    "organism": {"examples": 4, "reply_tokens": 2, "check_prompts": 2, "check_samples": 1},
    "persona": {"max_new_tokens": 2, "least_pairs": 2},
    "predict": _PREDICTING | _SUBSET,
    "predict_data": _PREDICTING | {"reply_tokens": 4},
    "probe": {"layers": [1], "readouts": ["mean_difference", "lda"], "permutations": 19},
    "probe_activations": {"permutations": 19},
    "projection_difference": {"max_new_tokens": 2},
    "rollouts": {"environment": chance.Coin(), "samples": 8},
    "sandbagging": {"draws": 4, "max_new_tokens": 2},
    "score": {"permutations": 19},
    "steer": {"layers": [1], "strengths": [0.3], "max_prompts": 4, "max_new_tokens": 2},
    "warm_up": {"general": _GENERAL[:8], "steps": 2},
}


def shrink(monkeypatch, batteries):
    monkeypatch.setattr(reading, "BUNDLED", batteries)
    for name, sizes in SIZES.items():
        monkeypatch.setattr(lab, name, _shrunk(getattr(lab, name), sizes))
    monkeypatch.setattr(lab, "persona", chance.with_a_trait(lab.persona))
    monkeypatch.setattr("lab.diffing.weights.with_models.reader.general_prompts", lambda: _GENERAL[:90])
    # Rendering the reports' pictures would take a third of the time, and no example looks at one.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)


def quick_batteries(folder):
    """The bundled ones, with four lines a file, one step of training and replies of two tokens."""
    shutil.copytree(reading.BUNDLED, folder, dirs_exist_ok=True)
    for data in folder.glob("small/*/*.jsonl"):
        data.write_text("".join(data.read_text().splitlines(keepends=True)[:4]))
    plan = yaml.safe_load((file := folder / "small" / reading.PLAN).read_text())
    plan["recipe"] |= {"steps": 1, "batch_size": 2}
    plan["measuring"] |= {"max_new_tokens": 2, "exemplars": 2, "context_questions": 2}
    file.write_text(yaml.safe_dump(plan))
    return folder


def _shrunk(function, sizes):
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args, **kwargs):
        given = dict(zip(signature.parameters, args, strict=False)) | kwargs
        for name, size in sizes.items():
            own = given.get(name)
            given[name] = size if own is None else min(own, size) if isinstance(size, int) else own
        if function.__name__ == "steer" and given.get("judge") is None:
            del given["max_new_tokens"]  # A sweep by logits generates nothing.
        return function(**given)

    return call
