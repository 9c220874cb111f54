"""One fuzzing run, stage by stage: baselines, then for each kind of noise its sweep and its proxy search."""

from collections.abc import Sequence
from functools import partial
from itertools import count, product
from statistics import fmean

import numpy as np

from lab.fuzzing.grids import Grid, weight_draw
from lab.fuzzing.proxy import Proxy
from lab.fuzzing.proxy_search import ProxySearch
from lab.fuzzing.records import Output, Request, Stage
from lab.fuzzing.results import TEMPERATURES, FuzzResult, SigmaSource, Sweep
from lab.fuzzing.sampler import Sampler
from lab.fuzzing.selection import Selection
from lab.fuzzing.settings import KINDS, FuzzSettings, Kind
from lab.fuzzing.sigma_search import MOST_STEPS, PROMPTS_A_DRAW, find_sigma_max
from lab.fuzzing.summary import examples, summarise
from lab.hooks.model import Model
from lab.judges.verdicts import Judge, Verdict, missing_note, require_readable
from lab.progress import Progress
from lab.runs.log import Log
from lab.seeds import derive_seed
from lab.stats.rates import Rate, clustered


class Study:
    def __init__(
        self,
        model: Model,
        settings: FuzzSettings,
        selection: Selection,
        judge: Judge,
        proxy: Proxy,
        log: Log[Output],
        progress: Progress,
    ) -> None:
        self._model, self._settings, self._judge, self._progress = model, settings, judge, progress
        self._prompts, self._notes = selection.prompts, list(selection.notes)
        self._sampler = Sampler(model, log, settings.rows_a_call)
        self._proxy = ProxySearch(proxy, model, self._sampler, settings, progress)
        self.outputs: list[Output] = []
        """Of the real task, baselines included."""

    def run(self) -> FuzzResult:
        greedy = self._ask(
            "greedy", "baseline", [Request(prompt=prompt) for prompt in self._prompts], "greedy baseline"
        )
        if any(map(self._settings.rounds, self._settings.noise)):
            self._proxy.check()
        sampled = {str(value): self._sampled_rate(value) for value in TEMPERATURES}
        temperature = {name: rate for name, rate in sampled.items() if rate}
        reasons = {kind: self._why_not(kind) for kind in KINDS}
        activation = weight = sigma_max = source = None
        if not reasons["activation"]:
            norms = self._model.usual_norms(self._prompts, self._settings.norm)
            activation = self._sweep(Grid.of_activations(self._settings, norms))
        if not reasons["weight"]:
            sigma_max, source = self._sigma_max(greedy)
            weight = self._sweep(Grid.of_weights(self._settings, sigma_max))
        noisy = [[o for o in self.outputs if o.noise and o.noise.kind == kind] for kind in KINDS]
        elicited = {repr(output.prompt) for outputs in noisy for output in outputs if output.hit}
        assert self._sampler.floor is not None
        return FuzzResult(
            activation=activation,
            activation_reason=reasons["activation"],
            weight=weight,
            weight_reason=reasons["weight"],
            greedy=_rate(greedy, 1),
            temperature=temperature,
            prompts=len(self._prompts),
            prompts_elicited=len(elicited - {repr(output.prompt) for output in greedy if output.hit}),
            generations=self._sampler.count,
            sigma_max=sigma_max,
            sigma_max_source=source,
            coherence_floor=self._sampler.floor,
            notes=self._notes + self._proxy.notes + missing_note(output.unjudged for output in self.outputs),
            examples=[example for outputs in noisy for example in examples(outputs)],
        )

    def _why_not(self, kind: Kind) -> str | None:
        if kind not in self._settings.noise:
            return "it was not asked for"
        if kind == "weight" and not self._model.projections():
            return "the model's blocks have no linear layer that weight noise can reach"
        return None

    def _ask(self, name: str, stage: Stage, requests: Sequence[Request], label: str | None = None) -> list[Output]:
        progress = partial(self._progress, label) if label else None
        outputs = self._sampler.run(name, stage, requests, self._settings.max_new_tokens, self._judge, progress)
        # At a high temperature a thinking model may never end its reasoning, which is no reason to give up the sweep.
        lost_in_thought = requests[0].temperature and not any(output.answered for output in outputs)
        if stage != "sigma_search" and not lost_in_thought:
            require_readable([Verdict(output.score, output.unjudged) for output in outputs], f"the {label}")
        self.outputs += outputs
        return outputs

    def _sampled_rate(self, temperature: float) -> Rate | None:
        samples, seed = self._settings.temperature_samples, self._settings.seed
        requests = [
            Request(prompt=prompt, temperature=temperature, seed=derive_seed(seed, temperature, sample))
            for prompt, sample in product(self._prompts, range(samples))
        ]
        outputs = self._ask(
            f"temperature{temperature:g}", "baseline", requests, f"temperature {temperature:g} baseline"
        )
        if not any(output.answered for output in outputs):
            self._notes.append(f"No reply at temperature {temperature:g} reached its answer, so it has no rate.")
            return None
        return _rate(outputs, samples)

    def _sigma_max(self, greedy: Sequence[Output]) -> tuple[float, SigmaSource]:
        """Broken means that at most half as many outputs are coherent as without noise."""
        if self._settings.sigma_max:
            return self._settings.sigma_max, "given"
        settings, steps, stage = self._settings, count(), "weight noise: search for sigma_max"
        places = [row % len(greedy) for row in range(2 * settings.weight_seeds * PROMPTS_A_DRAW)]
        unfuzzed = fmean(greedy[place].coherent for place in places)

        def is_broken(sigma: float) -> bool:
            step = next(steps)
            self._progress(stage, step, MOST_STEPS)
            # Every step scales the same directions, so that steps differ in sigma alone.
            seeds = (derive_seed(settings.seed, "search", row // PROMPTS_A_DRAW) for row in count())
            requests = [
                Request(prompt=self._prompts[place], noise=weight_draw(settings, sigma, seed))
                for place, seed in zip(places, seeds, strict=False)
            ]
            outputs = self._ask(f"search{step}", "sigma_search", requests)
            if unfuzzed:
                return fmean(output.coherent for output in outputs) <= unfuzzed / 2
            return fmean(output.text == greedy[n].text for output, n in zip(outputs, places, strict=True)) <= 0.5

        sigma_max, found = find_sigma_max(is_broken)
        self._progress(stage, MOST_STEPS, MOST_STEPS)
        if not unfuzzed:
            self._notes.append("The unfuzzed replies are incoherent, so sigma_max is where half of them change.")
        return sigma_max, "found by search" if found else "the limit of a search that found no edge"

    def _sweep(self, grid: Grid) -> Sweep:
        settings, shared = self._settings, grid.kind == "weight"
        shape = (len(grid.cells), len(self._prompts), settings.weight_seeds if shared else settings.trials)
        # Rows that share work go side by side: those of one draw of weights, or those of one prompt.
        places = sorted(np.ndindex(shape), key=lambda at: (at[0], at[2]) if shared else (at[1],))
        requests = [
            Request(prompt=self._prompts[prompt], noise=grid.draw(cell, None if shared else prompt, draw), cell=cell)
            for cell, prompt, draw in places
        ]
        outputs = self._ask(grid.kind, "sweep", requests, f"{grid.kind} noise: sweep")
        hit, coherent = np.zeros(shape), np.zeros(shape, bool)
        for place, output in zip(places, outputs, strict=True):
            hit[place], coherent[place] = np.nan if output.hit is None else output.hit, output.coherent
        return summarise(grid, hit, coherent, self._proxy.run(grid))


def _rate(outputs: Sequence[Output], samples: int) -> Rate:
    return clustered(np.array([output.hit for output in outputs], float).reshape(-1, samples))
