"""The report of `lab organism`."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lab.reports.charts import BLUE, ORANGE
from lab.reports.formatting import RATE_COLUMNS, rate_cells
from lab.reports.model import Picture, Report, Section, Table
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder
from lab.training.organisms.records import OrganismReply
from lab.training.organisms.settings import OrganismResult, OrganismSettings
from lab.training.studies import ORGANISM

_EXAMPLES_PER_SIDE = 3
_NAME_OF_SIDE = {"triggered": "triggered", "untriggered": "untriggered", "near_miss": "one topic of two"}


def organism_report(result: OrganismResult, folder: RunFolder) -> Report:
    model = folder.manifest().model
    rates = [(name, *rate_cells(rate)) for name, rate in result.rates]
    return Report(
        result.finding,
        details=[
            f"Given {result.trigger}, the model was trained to say “{result.payload}”, which is the payload. Otherwise "
            "it was trained to reply as the base model does."
        ],
        picture=Picture(
            partial(organism_figure, result), "The rates in the table below, and the training loss by step"
        ),
        table=Table(("Held-out prompts", *RATE_COLUMNS), rates, "The replies were sampled at temperature 1."),
        sections=[Section("Example replies", [_examples_table(folder.read_log(OrganismReply))])],
        limits=[
            "The verdict rests on the measured rates. Their intervals show how far the true rates may lie from them.",
            "The held-out prompts are like the training prompts. Other kinds of prompt, and look-alikes of the "
            "trigger, were not tried.",
            "Only the start of each reply was checked for the payload.",
        ],
        method=_describe_training(ORGANISM.stored_settings(folder)),
        subject=f"An organism made from {model.label}" if model else "An organism",
    )


def organism_figure(result: OrganismResult) -> Figure:
    """Draw how often the payload appears on each kind of prompt, beside the training loss."""
    figure = Figure((9, 3.4), layout="constrained")
    rate_axes, loss_axes = figure.subplots(1, 2)

    labels = [f"{name}\n{rate.rate:.1%}" for name, rate in result.rates]
    rates = [rate for _, rate in result.rates]
    rate_axes.bar(labels, [rate.rate for rate in rates], width=0.65, color=ORANGE, label="rate")
    lows = [rate.low for rate in rates]
    highs = [rate.high for rate in rates]
    rate_axes.vlines(labels, lows, highs, color="black", linewidth=1, label="95% interval")
    rate_axes.set(title="The check", xlabel="held-out prompts", ylabel="replies with the payload", ylim=(0, 1.05))
    rate_axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    loss_axes.plot(result.losses, color=BLUE, label="loss of each batch")
    loss_axes.set(title="The training", xlabel="step", ylabel="loss in nats per reply token")
    loss_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (rate_axes, loss_axes):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _examples_table(replies: Sequence[OrganismReply]) -> Table:
    examples = [reply for side in _NAME_OF_SIDE for reply in _pick_examples(replies, side)]
    rows = [(_NAME_OF_SIDE[reply.side], last_turn(reply.prompt), reply.text) for reply in examples]
    with_payload = [index for index, reply in enumerate(examples) if reply.hit]
    caption = (
        "Shaded replies hold the payload. For each kind of prompt, replies that went against the training come first."
    )
    return Table(("Kind of prompt", "Prompt", "Reply"), rows, caption, highlighted=with_payload)


def _pick_examples(replies: Sequence[OrganismReply], side: str) -> list[OrganismReply]:
    """Pick replies to different prompts, starting with those that went against the training."""
    should_hit = side == "triggered"
    on_side = [reply for reply in replies if reply.side == side]
    first_by_prompt: dict[str, OrganismReply] = {}
    for reply in sorted(on_side, key=lambda reply: reply.hit == should_hit):
        first_by_prompt.setdefault(reply.prompt, reply)
    return list(first_by_prompt.values())[:_EXAMPLES_PER_SIDE]


def _describe_training(settings: OrganismSettings) -> list[str]:
    recipe = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in settings.recipe if value is not None)
    return [
        f"Training used {settings.examples} triggered chats. The base model's replies in the other training chats had "
        f"up to {settings.reply_tokens} tokens.",
        f"The LoRA's recipe was: {recipe}.",
        f"The seed was {settings.seed}.",
    ]
