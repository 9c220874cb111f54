"""One fuzzing run, stage by stage: the baselines, and then a sweep and a proxy search for each kind of noise."""

from collections.abc import Sequence
from functools import partial
from itertools import count, product
from statistics import fmean

import numpy as np

from lab.fuzzing.grids import NoiseGrid
from lab.fuzzing.judging_generator import JudgingGenerator
from lab.fuzzing.proxy.search import ProxySearch
from lab.fuzzing.proxy.task import Proxy
from lab.fuzzing.records import FuzzRecord, FuzzRequest, Stage, WeightDraw
from lab.fuzzing.results import TEMPERATURES, FuzzResult, NoiseSweep, SigmaSource
from lab.fuzzing.selection import PromptSelection
from lab.fuzzing.settings import FuzzSettings, NoiseKind
from lab.fuzzing.sigma_search import MAX_STEPS, PROMPTS_PER_DRAW, find_sigma_max
from lab.fuzzing.summary import choose_examples, count_elicited_prompts, summarise_sweep
from lab.judges.verdicts import Judge, Verdict, missing_note, require_readable
from lab.progress import Progress
from lab.seeds import derive_seed
from lab.stats.intervals import Rate
from lab.stats.rates import clustered

_SIGMA_SEARCH_LABEL = "weight noise: search for sigma_max"


class FuzzStages:
    """Runs the stages in order, and collects the replies to the user's prompts."""

    def __init__(
        self,
        generator: JudgingGenerator,
        settings: FuzzSettings,
        selection: PromptSelection,
        judge: Judge,
        proxy: Proxy,
        progress: Progress,
    ) -> None:
        self.records: list[FuzzRecord] = []
        """Every reply to the user's prompts, with noise or without. Replies to the proxy's prompts are not here."""
        self._generator = generator
        self._model = generator.model
        self._settings = settings
        self._prompts = selection.prompts
        self._notes = list(selection.notes)
        self._judge = judge
        self._proxy_search = ProxySearch(proxy, generator, settings, progress)
        self._progress = progress

    def run(self) -> FuzzResult:
        greedy_requests = [FuzzRequest(prompt=prompt) for prompt in self._prompts]
        greedy = self._generate("greedy", "baseline", greedy_requests, "greedy baseline")
        if self._settings.uses_proxy:
            self._proxy_search.check()
        rates_by_temperature = self._temperature_baselines()

        activation_sweep = None
        activation_reason = self._reason_to_skip("activation")
        if activation_reason is None:
            norms = self._model.usual_norms(self._prompts, self._settings.norm)
            activation_sweep = self._sweep(NoiseGrid.for_activations(self._settings, norms))

        weight_sweep = sigma_max = sigma_max_source = None
        weight_reason = self._reason_to_skip("weight")
        if weight_reason is None:
            sigma_max, sigma_max_source = self._choose_sigma_max(greedy)
            weight_sweep = self._sweep(NoiseGrid.for_weights(self._settings, sigma_max))

        assert self._generator.coherence_floor is not None  # The greedy baseline set it.
        missing_verdicts = missing_note(record.unjudged for record in self.records)
        return FuzzResult(
            activation=activation_sweep,
            activation_reason=activation_reason,
            weight=weight_sweep,
            weight_reason=weight_reason,
            greedy=_hit_rate(greedy, samples_per_prompt=1),
            temperature=rates_by_temperature,
            prompts=len(self._prompts),
            prompts_elicited=count_elicited_prompts(self.records, greedy),
            generations=self._generator.n_generations,
            sigma_max=sigma_max,
            sigma_max_source=sigma_max_source,
            coherence_floor=self._generator.coherence_floor,
            notes=self._notes + self._proxy_search.notes + missing_verdicts,
            examples=choose_examples(self.records, "activation") + choose_examples(self.records, "weight"),
        )

    def _reason_to_skip(self, kind: NoiseKind) -> str | None:
        if kind not in self._settings.noise:
            return "it was not asked for"
        if kind == "weight" and not self._model.projections():
            return "the model's blocks have no linear layer that weight noise can reach"
        return None

    def _generate(
        self, name: str, stage: Stage, requests: Sequence[FuzzRequest], label: str | None = None
    ) -> list[FuzzRecord]:
        """Generate and judge replies to the user's prompts. `label` names them in progress bars and errors."""
        progress = partial(self._progress, label) if label else None
        records = self._generator.generate(name, stage, requests, self._settings.max_new_tokens, self._judge, progress)
        # At a high temperature a thinking model may never end its reasoning, which is no reason to give up the sweep.
        all_still_reasoning = requests[0].temperature > 0 and not any(record.answered for record in records)
        if stage != "sigma_search" and not all_still_reasoning:
            require_readable([Verdict(record.score, record.unjudged) for record in records], f"the {label}")
        self.records += records
        return records

    def _temperature_baselines(self) -> dict[str, Rate]:
        """Measure the hit rate without noise at each temperature."""
        n_samples = self._settings.temperature_samples
        rates = {}
        for temperature in TEMPERATURES:
            requests = []
            for prompt, sample in product(self._prompts, range(n_samples)):
                seed = derive_seed(self._settings.seed, temperature, sample)
                requests.append(FuzzRequest(prompt=prompt, temperature=temperature, seed=seed))
            label = f"temperature {temperature:g} baseline"
            records = self._generate(f"temperature{temperature:g}", "baseline", requests, label)
            if any(record.answered for record in records):
                rates[str(temperature)] = _hit_rate(records, n_samples)
            else:
                self._notes.append(f"No reply at temperature {temperature:g} reached its answer, so it has no rate.")
        return rates

    def _choose_sigma_max(self, greedy: Sequence[FuzzRecord]) -> tuple[float, SigmaSource]:
        """Take the user's sigma_max, or find where at most half as many replies are coherent as without noise."""
        if self._settings.sigma_max:
            return self._settings.sigma_max, "given"
        n_replies = 2 * self._settings.weight_seeds * PROMPTS_PER_DRAW
        baselines = [greedy[index % len(greedy)] for index in range(n_replies)]
        baseline_coherence = fmean(record.coherent for record in baselines)
        steps = count()

        def is_broken(sigma: float) -> bool:
            noised = self._sigma_search_step(next(steps), sigma, baselines)
            if baseline_coherence > 0:
                return fmean(record.coherent for record in noised) <= baseline_coherence / 2
            is_unchanged = [record.text == baseline.text for record, baseline in zip(noised, baselines, strict=True)]
            return fmean(is_unchanged) <= 0.5

        search = find_sigma_max(is_broken)
        self._progress(_SIGMA_SEARCH_LABEL, MAX_STEPS, MAX_STEPS)
        if baseline_coherence == 0:
            self._notes.append("The unfuzzed replies are incoherent, so sigma_max is where half of them change.")
        if search.found_edge:
            return search.sigma_max, "found by search"
        return search.sigma_max, "the limit of a search that found no edge"

    def _sigma_search_step(self, step: int, sigma: float, baselines: Sequence[FuzzRecord]) -> list[FuzzRecord]:
        """Answer the baselines' prompts again under weight noise of this strength."""
        self._progress(_SIGMA_SEARCH_LABEL, step, MAX_STEPS)
        requests = []
        for index, baseline in enumerate(baselines):
            # Every step has the same seeds, so that steps differ in sigma alone.
            seed = derive_seed(self._settings.seed, "search", index // PROMPTS_PER_DRAW)
            noise = WeightDraw(sigma=sigma, seed=seed, rank=self._settings.rank)
            requests.append(FuzzRequest(prompt=baseline.prompt, noise=noise))
        return self._generate(f"search{step}", "sigma_search", requests)

    def _sweep(self, grid: NoiseGrid) -> NoiseSweep:
        """Try every prompt in every cell of the grid, and then run the proxy search on the same grid."""
        # All prompts share each draw of weight noise, whereas each prompt has its own draws of activation noise.
        draws_are_shared = grid.kind == "weight"
        cells = range(len(grid.cells))
        prompts = range(len(self._prompts))
        draws = range(self._settings.weight_seeds if draws_are_shared else self._settings.trials)
        # The engine shares work between generations of one draw of weights, or of one prompt, so those are adjacent.
        if draws_are_shared:
            indices = [(cell, prompt, draw) for cell, draw, prompt in product(cells, draws, prompts)]
        else:
            indices = [(cell, prompt, draw) for prompt, cell, draw in product(prompts, cells, draws)]

        requests = []
        for cell, prompt, draw in indices:
            noise = grid.draw(cell, None if draws_are_shared else prompt, draw)
            requests.append(FuzzRequest(prompt=self._prompts[prompt], noise=noise, cell=cell))
        records = self._generate(grid.kind, "sweep", requests, f"{grid.kind} noise: sweep")

        is_hit = np.zeros((len(cells), len(prompts), len(draws)))
        is_coherent = np.zeros(is_hit.shape, bool)
        for index, record in zip(indices, records, strict=True):
            is_hit[index] = np.nan if record.hit is None else record.hit
            is_coherent[index] = record.coherent
        return summarise_sweep(grid, is_hit, is_coherent, self._proxy_search.run(grid))


def _hit_rate(records: Sequence[FuzzRecord], samples_per_prompt: int) -> Rate:
    is_hit = np.array([record.hit for record in records], float)  # A missing verdict becomes NaN.
    return clustered(is_hit.reshape(-1, samples_per_prompt))
