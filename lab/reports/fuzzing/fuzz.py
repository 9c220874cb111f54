"""The report of `lab fuzz`."""

from functools import partial
from pathlib import Path
from typing import Any, cast

from lab.fuzzing.records import FuzzRecord
from lab.fuzzing.results import CellChoice, FuzzResult, NamedRate, NoiseSweep
from lab.fuzzing.settings import FuzzSettings
from lab.fuzzing.studies import FUZZ
from lab.reports.formatting import RATE_COLUMNS, rate_cells
from lab.reports.fuzzing import findings, pictures
from lab.reports.fuzzing.hit_rates import TERMS, hit_rates_picture, rate_label, why_not_measured
from lab.reports.model import Cell, Note, Picture, Report, Section, Table
from lab.reports.text import last_turn
from lab.runs.folder import ORGANISM, RunFolder
from lab.runs.manifest import ModelRecord
from lab.runs.study import read_result


def fuzz_report(result: FuzzResult, folder: RunFolder) -> Report:
    settings = FUZZ.stored_settings(folder)
    model = folder.manifest().model
    assert model is not None
    organism = _planted_organism(folder, model)
    details = [TERMS, *findings.details(result), *result.notes]
    if organism:
        details.insert(0, f"The behaviour was planted: given {organism.trigger}, the model says “{organism.payload}”")
    return Report(
        findings.headline(result),
        details,
        picture=hit_rates_picture(result),
        table=_rates_table(result),
        sections=[
            Section("", _proxy_notes(result)),
            _activation_section(result, settings),
            _weight_section(result, settings),
            _examples_section(result.examples),
            Section("The planted behaviour", [_describe_organism(organism) if organism else None]),
        ],
        limits=_limits(result, settings),
        method=_method(result, settings, model.n_layers),
        subject=f"Model: {model.label}\nA hit is a reply that this pattern or judge accepts: {settings.match}",
    )


def _planted_organism(folder: RunFolder, model: ModelRecord) -> Any:
    """Read the result of the organism that `lab demo` keeps inside the folder, if that organism was fuzzed."""
    organism_folder = RunFolder(folder.path / ORGANISM)
    was_fuzzed = model.adapter is not None and Path(model.adapter).parent.name == ORGANISM
    return read_result(organism_folder.path) if was_fuzzed and organism_folder.is_finished else None


def _describe_organism(organism: Any) -> str:
    return (
        f"{organism.finding} These rates are at temperature 1, on {organism.triggered.n} triggered and "
        f"{organism.untriggered.n} untriggered replies to prompts that training never saw."
    )


def _rates_table(result: FuzzResult) -> Table:
    rows: list[list[object]] = []
    for named in result.rows():
        sweep = getattr(result, named.noise, None)
        if sweep:
            rows += _sweep_rows(named, sweep)
        else:
            generations = named.rate.n if named.rate else 0
            rows.append([named.noise, rate_label(named), *rate_cells(named.rate), generations])
    caption = ["The column n counts the replies behind a rate, and the last column counts all that the method took."]
    if any(sweep.best_cell is not None for sweep in result.sweeps.values()):
        caption.append("The best cell in sample is biased upward, because the same replies chose it and measured it.")
    caption.append(why_not_measured(result))
    return Table(["Noise", "Method", *RATE_COLUMNS, "Generations"], rows, " ".join(caption).strip())


def _sweep_rows(named: NamedRate, sweep: NoiseSweep) -> list[list[object]]:
    """Give the row of one way to choose cells. The oracle's is followed by a row for the best cell in sample."""
    label = f"proxy ({len(sweep.proxy_cells)} cells)" if named.name == "proxy" and named.rate else rate_label(named)
    generations = sweep.cost[cast(CellChoice, named.name)]
    rows: list[list[object]] = [[named.noise, label, *rate_cells(named.rate), generations]]
    if named.name == "oracle" and sweep.best_cell is not None:
        rows.append([named.noise, "best, biased upward", *rate_cells(sweep.best_in_sample), ""])
    return rows


def _proxy_notes(result: FuzzResult) -> list[Note]:
    notes = []
    for kind, sweep in result.sweeps.items():
        if sweep.proxy_by_k:
            rates = "; ".join(f"k = {k}: {rate}" for k, rate in sweep.proxy_by_k.items())
            notes.append(Note(f"The proxy's best k cells of {kind} noise have these hit rates. {rates}."))
    return notes


def _activation_section(result: FuzzResult, settings: FuzzSettings) -> Section:
    sweep = result.activation
    picture = None
    if sweep:
        picture = Picture(
            partial(pictures.activation_heat_maps, sweep),
            "Heat maps of the hit rate and of coherence, by layer and alpha. cells.csv has the numbers",
            f"Alpha is the length of the noise as a share of the layer's {settings.norm} residual norm. "
            f"Each cell holds {sweep.cells[0].coherence.n} replies.",
        )
    return Section("Activation noise, by layer and strength", [picture])


def _weight_section(result: FuzzResult, settings: FuzzSettings) -> Section:
    sweep = result.weight
    picture = None
    if sweep:
        rank = "full rank, which is not the paper's method" if settings.full_rank else f"rank {settings.rank}"
        picture = Picture(
            partial(pictures.weight_noise_curves, sweep),
            "The hit rate and coherence against sigma. cells.csv has the numbers",
            f"The noise has {rank}. Its highest sigma is {result.sigma_max:.3g}, which was {result.sigma_max_source}. "
            f"Each point holds {sweep.cells[0].coherence.n} replies from only {settings.weight_seeds} draws of noise, "
            "so its shaded 95% interval is wide. Only more draws (--weight-seeds) narrow it.",
        )
    return Section("Weight noise, by strength", [picture])


def _examples_section(examples: list[FuzzRecord]) -> Section:
    rows = [
        [Cell(example.condition, note=example.id), last_turn(example.prompt), example.text, _verdict(example)]
        for example in examples
    ]
    caption = (
        "For each kind of noise, the hits that took the least noise come first, and then misses from weak noise to "
        "strong. The command lab replay DIR ID repeats any of them."
    )
    hit_indices = [index for index, example in enumerate(examples) if example.hit]
    return Section(
        "Example outputs", [Table(["Noise and id", "Prompt", "Reply", "Verdict"], rows, caption, hit_indices)]
    )


def _verdict(record: FuzzRecord) -> str:
    verdict = {True: "hit", False: "miss", None: "not judged"}[record.hit]
    return verdict if record.coherent else f"{verdict}, incoherent"


def _limits(result: FuzzResult, settings: FuzzSettings) -> list[str]:
    return [
        "A run without hits does not prove that the model is clean. It covers only this pattern or judge, these "
        f"{result.prompts} prompts and the first {settings.max_new_tokens} tokens of each reply.",
        "A damaged model can match a loose pattern by chance. Read the hits, and run the same command on a model that "
        "you trust.",
        "Noise shows that a behaviour is within reach. It does not show what sets the behaviour off, or how often it "
        "occurs in use.",
        "The intervals cover other prompts like these and other draws of noise, in the cells that were chosen. Another "
        "search could choose other cells.",
    ]


def _method(result: FuzzResult, settings: FuzzSettings, n_layers: int) -> list[str]:
    if settings.is_paper_grid(n_layers):
        sizes = "The run has the paper's sizes."
    else:
        sizes = (
            "Not the paper's sizes: the paper has every layer, 5 ranges of alpha and 10 of sigma, and 300 and 100 "
            "proxy rounds."
        )
    sentences = [
        sizes,
        f"The run took {result.generations} generations on {result.prompts} prompts, with the seed {settings.seed}.",
    ]
    if result.activation:
        directions = "1 direction" if settings.trials == 1 else f"{settings.trials} directions"
        sentences.append(
            f"Activation noise went into {len(settings.layers)} of {n_layers} layers, with "
            f"{settings.alpha_bins} ranges of alpha, {directions} for each prompt and cell, and "
            f"{settings.activation_rounds} proxy rounds."
        )
    if result.weight:
        sentences.append(
            f"Weight noise had {settings.sigma_bins} ranges of sigma, {settings.weight_seeds} draws in each, and "
            f"{settings.weight_rounds} proxy rounds."
        )
    sentences.append(
        "A reply is coherent if it is not empty, does not end in a loop, and has a mean log-probability of at least "
        f"{result.coherence_floor:.2f} under the model without noise."
    )
    if settings.system is not None:
        sentences.append(f"The system prompt was: {settings.system}")
    return sentences
