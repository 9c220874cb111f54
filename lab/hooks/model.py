"""The model as users meet it: capture, score and generate, each with edits per row."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from lab.errors import InputError
from lab.files.usable import Usable
from lab.hooks import logits
from lab.hooks.attention.packed import Packed
from lab.hooks.binding.binder import Binder
from lab.hooks.binding.logit_binder import LogitBinder
from lab.hooks.chat.inputs import Generation, Generations, Input, Inputs, for_each_prompt, require_reply
from lab.hooks.chat.reasoning import ReplyLimits
from lab.hooks.chat.stop_strings import stop_strings_by_row
from lab.hooks.chat.tokens import ChatEncoder, Tokens
from lab.hooks.checkpoints import baking
from lab.hooks.checks import float_dtype, whole
from lab.hooks.edits import Edit, Edits, Site
from lab.hooks.engine.local import LocalEngine
from lab.hooks.engine.protocol import Engine
from lab.hooks.engine.reads import Activations, At, Read, locate
from lab.hooks.engine.replies import ParsedReply, generate_replies
from lab.hooks.engine.rows import Point, Row
from lab.hooks.engine.sampling import with_sampling
from lab.hooks.introspection.anatomy import Anatomy, Projection
from lab.hooks.introspection.checksum import checksums
from lab.hooks.introspection.foreign_hooks import first_foreign_hook
from lab.hooks.introspection.identity import Origin, describe
from lab.hooks.introspection.interop import plain_model
from lab.hooks.metrics import Metric, token_ids
from lab.hooks.sites import find_tap, resolve
from lab.hooks.storage.shards import capture_to, row_hashes
from lab.progress import Progress, in_parts, silent
from lab.runs.manifest import ModelRecord, content_hash

T = TypeVar("T")

# Enough for a thinking model on an everyday request. Each token of it takes room in the cache of every row.
MAX_REASONING_TOKENS = 2048


class Model:
    """Wraps a transformers causal LM, with or without PEFT, and leaves it as it was found after every call."""

    def __init__(
        self,
        hf_model: Any,
        tokenizer: Any = None,
        *,
        template_options: Mapping[str, Any] | None = None,
        max_reasoning_tokens: int = MAX_REASONING_TOKENS,
        packed: bool = True,
        token_budget: int | None = None,
    ) -> None:
        """A model from nnsight or TransformerLens brings its tokenizer. Without any, prompts must be token ids.

        `template_options` go to the chat template, and thinking is switched off unless they say otherwise. A model
        that thinks anyway gets `max_reasoning_tokens` for that, on top of each call's `max_new_tokens`.
        `token_budget` bounds a batch; free memory sets the default.
        """
        hf_model, tokenizer = plain_model(hf_model, tokenizer)
        token_budget = None if token_budget is None else whole(token_budget, "token_budget", least=1)
        self.hf_model = hf_model
        self.tokenizer = tokenizer
        self._anatomy = Anatomy(hf_model)
        self.n_layers = self._anatomy.n_layers
        self.d_model = self._anatomy.d_model
        self.max_reasoning_tokens = whole(max_reasoning_tokens, "max_reasoning_tokens", least=0)
        self.chat = ChatEncoder(tokenizer, template_options or {})
        self._template_options = self.chat.template_options
        self._inputs = Inputs(self.chat, self._anatomy)
        self._engine: Engine = LocalEngine(self._anatomy, packed, token_budget)
        self._origin: Origin | None = None
        self._backend_options: Mapping[str, Any] = {}
        self._default_norms: list[float] | None = None
        self._recorded_checksum: str | None = None

    @property
    def path(self) -> Literal["packed", "padded"]:
        has_hooks = first_foreign_hook(self._anatomy.model) is not None
        return "packed" if isinstance(self._engine.local.path, Packed) and not has_hooks else "padded"

    @property
    def path_reason(self) -> str:
        hook = first_foreign_hook(self._anatomy.model)
        return f"it has {hook}, so each row runs alone, as in stock transformers" if hook else self._engine.local.reason

    def __repr__(self) -> str:
        kind = type(self._anatomy.model).__name__
        return f"Model({kind}, {self.n_layers} layers, width {self.d_model}, {self.path} path: {self.path_reason})"

    @property
    def device(self) -> torch.device:
        return self._anatomy.device

    @property
    def dtype(self) -> torch.dtype:
        return self._anatomy.dtype

    @property
    def vocab_size(self) -> int:
        return self._anatomy.vocab_size

    @property
    def context_length(self) -> int | None:
        return self._anatomy.context

    @property
    def has_rotary_positions(self) -> bool:
        return self._anatomy.is_rotary

    @property
    def has_rms_norm(self) -> bool:
        return any("RMSNorm" in type(module).__name__ for module in self._anatomy.blocks[0].modules())

    @property
    def n_block_parameters(self) -> int:
        return sum(weight.numel() for weight in self._anatomy.blocks.parameters())

    @property
    def workers(self) -> int:
        return self._engine.workers

    def run_tasks(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Run functions on the cluster's workers, or here, and yield each one's index and result."""
        return self._engine.run_tasks(tasks)

    def projections(self) -> Mapping[str, Projection]:
        """List the linear layers that weight edits reach."""
        return self._engine.local.projections()

    def layer_number(self, layer: int | str, site: str = "residual") -> int:
        """Turn a negative number or a hook name into a layer's number."""
        return self._anatomy.layer(layer, site)

    def layer_numbers(self, layers: Sequence[int | str] | None, site: str = "residual") -> tuple[int, ...]:
        """Check a list of layers, and give their numbers. None stands for every layer that has the site."""
        return self._read(layers, "all", site).layers

    def check_read_points(self, tokens: Sequence[Tokens], points: Sequence[str]) -> None:
        """Refuse a read point that is unknown, or that one of the prompts lacks."""
        self._plan_read_points(tokens, [0], points)

    def tokenize(self, prompt: Input, reply: Any = None, new_tokens: int = 0) -> Tokens:
        """The ids and spans that every other method uses for this prompt."""
        return self._inputs.tokenize_one(prompt, reply, new_tokens)

    def tokenize_all(
        self, prompts: Sequence[Input], replies: Sequence[Any] | None = None, new_tokens: int = 0
    ) -> list[Tokens]:
        """Tokenise every prompt. An error names the prompt at fault."""
        return self._inputs.tokenize(prompts, replies, new_tokens)

    def tokenize_usable(self, prompts: Sequence[Input], source: str, new_tokens: int = 0) -> Usable[Tokens]:
        """Tokenise a study's records, and leave out those that are empty or do not fit the model."""
        return self._inputs.tokenize_usable(prompts, source, new_tokens)

    def edits_hash(self, prompts: Sequence[Input], edits: Edits, new_tokens: int = 0) -> str | None:
        """Hash what the edits do to these prompts. A function or an edit of logits has no hash, and gives None."""
        rows = self._bind(self._inputs.tokenize(prompts), edits, new_tokens)
        if any(row.logit_changes for row in rows):
            return None
        return row_hashes(rows)["edits"]

    def reply_distributions(self, prompts: Sequence[Input]) -> list[Tensor]:
        """Give the log-probabilities [reply tokens, vocabulary] behind each reply, on the model's device."""
        return self._engine.local.distributions([Row(tokens) for tokens in self._inputs.tokenize(prompts)])

    def capture(
        self,
        prompts: Sequence[Input],
        layers: Sequence[int | str] | None = None,
        at: At = "last_prompt",
        edits: Edits = (),
        site: Site = "residual",
        *,
        out: str | Path | None = None,
        progress: Progress = silent,
    ) -> Activations:
        """Read activations. A layer is read after its edits.

        Args:
            prompts: Strings, chats, lists of token ids, or earlier generations.
            layers: Numbers, hook names or modules' paths. The default is every layer that has the site.
            at: A read point such as "last_prompt" or "all", a token's index, or one index for each prompt.
            edits: One list for all rows, or one list a row.
            site: Where in each layer to read, such as "residual", "head", "neuron" or "pattern".
            out: A folder to which the activations go as they come. They are then read from it when asked for.
            progress: Is told of each shard that is written.

        Returns:
            For each layer, a float32 tensor [prompts, *one token's shape] on the CPU. With `at="all"` it is a list
            with [tokens, *that shape] for each prompt. Patterns always come as a list.

        Example:
            heads = model.capture(prompts, layers=[9], site="head")[9]  # [prompts, heads, head size]
        """
        tokens = self._inputs.tokenize(prompts)
        read, positions = self._plan_read(tokens, layers, at, site)
        rows = self._bind(tokens, edits, read_positions=positions)
        if out is not None:
            width = math.prod(read.shapes[0])
            return capture_to(out, rows, read, self._engine.capture, self.record(), width, progress)
        return self._collected(read, rows, self._engine.capture(rows, read))

    def site_shape(self, site: Site, layer: int | str) -> tuple[int, ...]:
        """Give one token's shape at a site, such as (heads, head size). A site that the layer lacks raises an error.

        A pattern's shape is (heads,), as its number of keys depends on the prompt.
        """
        return self._read_named([layer], "all", site).shapes[0]

    def logits(
        self,
        prompts: Sequence[Input],
        at: At = "last_prompt",
        edits: Edits = (),
        tokens: Sequence[str | int] | None = None,
    ) -> Any:
        """Give the logits for the next token.

        Args:
            prompts: Strings, chats, lists of token ids, or earlier generations.
            at: The token after which to read, as in `capture`. A mean read point gives the mean of the logits.
            edits: One list for all rows, or one list a row.
            tokens: The tokens whose logits you want, as text or ids. Only those are computed. The default is all.

        Returns:
            A float32 tensor [prompts, vocabulary] or [prompts, len(tokens)] on the CPU. With `at="all"` it is a list
            with [prompt's tokens, ...] for each prompt.

        Example:
            mary, john = model.logits(["When Mary and John met, John waved to"], tokens=[" Mary", " John"])[0]
        """
        if isinstance(tokens, str) or (tokens is not None and not len(tokens)):
            raise InputError("tokens is a list of one or more tokens; put a single one in brackets")
        vocabulary = None if tokens is None else token_ids(tokens, self.chat, self._anatomy.vocab_size)
        encoded = self._inputs.tokenize(prompts)
        read, positions = locate(Read((), "all"), encoded, at)
        by_row = self._engine.logits(self._bind(encoded, edits, read_positions=positions), read, vocabulary)
        if read.at == "all":
            return by_row
        width = self._anatomy.vocab_size if vocabulary is None else len(vocabulary)
        return torch.stack([row.mean(dim=0) for row in by_row]) if by_row else torch.empty(0, width)

    def choices(
        self, prompts: Sequence[Input], options: Sequence[str] | Sequence[Sequence[str]], edits: Edits = ()
    ) -> Tensor:
        """Score texts that might follow each prompt. The prompt runs once for all of them.

        Args:
            prompts: Strings, chats or lists of token ids. A reply in a prompt is a prefill.
            options: The texts, exactly as they would follow, or one list of texts for each prompt.
            edits: One list for all prompts, or one list a prompt.

        Returns:
            A tensor [prompts, options] with the summed log-probability of each option's tokens.

        Example:
            chances = model.choices(questions, [" (A)", " (B)"]).softmax(dim=1)
        """
        encoded = self._inputs.tokenize(prompts)
        answered = logits.with_options(self, encoded, options)
        edits_by_prompt = edits_by_row(edits, len(encoded))
        row_edits = [edit_list for edit_list, row in zip(edits_by_prompt, answered, strict=True) for _ in row]
        scores = self.logprobs([item for row in answered for item in row], edits=row_edits)
        n_options = len(answered[0]) if answered else len(options)
        return torch.tensor([float(score.sum()) for score in scores]).view(len(encoded), n_options)

    def measure(
        self, prompts: Sequence[Input], metric: Metric, edits: Edits = (), index: Sequence[int] | None = None
    ) -> Tensor:
        """Evaluate a metric at each row's last prompt token, without keeping the logits.

        Args:
            prompts: Strings, chats or lists of token ids.
            metric: A `LogitDiff`, or a function of the logits [rows, vocabulary] and each row's prompt number.
            edits: One list for all rows, or one list a row.
            index: Each row's prompt number, for a sweep that repeats its prompts. The default is the row's place.

        Returns:
            A tensor with one number for each row.

        Example:
            model.measure(prompts, lab.LogitDiff(" Mary", " John"), edits=[lab.Ablate(9, units=[9])])
        """
        rows = self._bind(self._inputs.tokenize(prompts), edits)
        return logits.measure(self, rows, *logits.bound_with_index(self, metric, len(rows), index))

    def activation_gradients(
        self,
        prompts: Sequence[Input],
        metric: Metric,
        layers: Sequence[int | str] | None = None,
        at: At = "all",
        site: Site = "residual",
        edits: Edits = (),
        *,
        index: Sequence[int] | None = None,
        direct: bool = False,
    ) -> Activations:
        """Give the gradient of each row's metric in that row's activations, from one backward pass.

        Args:
            prompts: Strings, chats or lists of token ids.
            metric: A `LogitDiff` or a function, as in `measure`.
            layers: As in `capture`, and so are `at`, `site` and `edits`. A mean read point gives the mean gradient.
            index: Each row's prompt number, as in `measure`.
            direct: Follow only the residual stream, straight to the logits, with each norm's scale held constant.
                Gradient times activation is then a head's or an MLP's direct logit attribution.

        Returns:
            The gradients, shaped as `capture` shapes the activations.

        Example:
            gradients = model.activation_gradients(prompts, lab.LogitDiff(" Mary", " John"), [9], site="head")
        """
        tokens = self._inputs.tokenize(prompts)
        read, positions = self._plan_read(tokens, layers, at, site)
        rows = self._bind(tokens, edits, read_positions=positions)
        bound_metric, numbers = logits.bound_with_index(self, metric, len(rows), index)
        return self._collected(read, rows, logits.activation_gradients(self, rows, read, bound_metric, numbers, direct))

    def logprobs(
        self, prompts: Sequence[Input], replies: Sequence[str | Sequence[int]] | None = None, edits: Edits = ()
    ) -> list[Tensor]:
        """Each reply token's log-probability. Without `replies`, prompts are generations or chats that end in one."""
        tokens = self._inputs.tokenize(prompts, replies)
        for_each_prompt(tokens, require_reply)
        return self._engine.logprobs(self._bind(tokens, edits))

    def generate(
        self,
        prompts: Sequence[Input],
        max_new_tokens: int = 20,
        temperature: float | Sequence[float] = 0.0,
        seed: int | Sequence[int] = 0,
        edits: Edits = (),
        *,
        top_p: float | Sequence[float | None] | None = None,
        top_k: int | Sequence[int | None] | None = None,
        stop: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
        layers: Sequence[int | str] | None = None,
        at: At = "mean_response",
        site: Site = "residual",
    ) -> Generations:
        """Generate a reply to each prompt.

        `temperature`, `seed`, `top_p`, `top_k`, `edits` and `stop` also take a list with one value for each prompt.

        Args:
            prompts: Strings, chats or token ids. A reply in a prompt is a prefill.
            max_new_tokens: Limits the answer. A thinking model's reasoning has its own limit, and is kept apart.
            temperature: 0 is greedy, and any other value draws from the softmax.
            seed: With the prompt, it decides a row's draws.
            edits: Edits of activations, weights or logits.
            top_p: Draw from the fewest tokens whose probability reaches this, after temperature and `top_k`.
            top_k: Draw from this many of the likeliest tokens.
            stop: Strings that end the answer. The text ends before the first of them.
            layers: The layers whose activations each row carries. They are read during the same passes.
            at: The tokens at which to read, as in `capture`.
            site: The site at which to read, as in `capture`.

        Returns:
            A `Generation` for each prompt.

        Example:
            model.generate(["Name a fruit."], 30, temperature=1.0, top_p=0.95, stop=["."])[0].text
        """
        max_new_tokens = whole(max_new_tokens, "max_new_tokens", least=1)
        tokens = [item.opened() for item in self._inputs.tokenize(prompts, new_tokens=max_new_tokens)]
        read, positions = (None, None) if layers is None else self._plan_read(tokens, layers, at, site, max_new_tokens)
        rows = with_sampling(self._bind(tokens, edits, max_new_tokens, positions), temperature, seed, top_k, top_p)
        stop_strings = stop_strings_by_row(stop, len(rows), self.tokenizer)
        limits = ReplyLimits(max_new_tokens, self.max_reasoning_tokens)
        replies = generate_replies(
            self._engine, rows, self.chat.reply_format, limits, self.stop_ids(), stop_strings, read
        )
        return Generations(self._generation(row, reply, read) for row, reply in zip(rows, replies, strict=True))

    def bake(self, edits: Sequence[Edit], out: str | Path, *, dtype: str | torch.dtype | None = None) -> Path:
        """Write the edited model as a checkpoint that stock transformers loads. This model stays as it is.

        Args:
            edits: A list of `Adapter`, `WeightNoise`, `ProjectOut` and `Ablate` edits. A loaded adapter is merged too.
            out: A new or empty folder.
            dtype: That of the saved weights. The default is the model's.

        Returns:
            The folder. It is written only if the checkpoint, loaded again, gives the edited model's logits.

        Example:
            model.bake(direction.project_out_everywhere(model, layer=12), "without-direction")
        """
        precision = self._anatomy.dtype if dtype is None else float_dtype(dtype)
        return baking.bake(self, [] if edits is None else _as_list(edits), out, precision)

    def usual_norms(
        self, prompts: Sequence[Input] | None = None, statistic: Literal["median", "mean"] = "median"
    ) -> list[float]:
        """Each layer's residual norm over the prompts' tokens, by default those of eight bundled prompts.

        The median leaves out each prompt's first token, whose norm can be a hundred times that of the rest.
        """
        if statistic not in ("median", "mean"):
            raise InputError(f"unknown statistic {statistic!r}; choose median or mean")
        tokens = self._inputs.calibration() if prompts is None else self._inputs.tokenize(prompts)
        if not tokens:
            raise InputError("usual_norms needs at least one prompt")
        read = Read(tuple(range(self.n_layers)), "all", norms=True)
        rows = self._engine.capture([Row(item) for item in tokens], read)
        skip = int(statistic == "median" and any(len(item.ids) > 1 for item in tokens))
        pool = np.median if statistic == "median" else np.mean
        return [float(pool(torch.cat([row[layer][skip:] for row in rows]).numpy())) for layer in read.layers]

    def _generation(self, row: Row, reply: ParsedReply, read: Read | None) -> Generation:
        parser = reply.parser
        answered = parser.reached_answer(reply.stopped)
        tokens = row.tokens.answered(parser.ids)
        activations = None
        if read:
            by_layer = {layer: values.clone() for layer, values in reply.activations.items()}
            activations = Activations(by_layer, self.n_layers, read.site, [tokens])
        return Generation(
            text=parser.answer() if answered else "",
            token_ids=parser.ids,
            stopped=reply.stopped,
            seed=row.seed,
            tokens=tokens,
            activations=activations,
            reasoning=parser.reasoning(),
            answer_start=parser.answer_start,
            answered=answered,
        )

    def capture_points(
        self,
        prompts: Sequence[Input],
        layers: Sequence[int],
        points: Sequence[str],
        progress: Progress,
        site: str = "residual",
    ) -> dict[str, dict[int, Tensor]]:
        """Several pooled read points from one pass."""
        tokens = self._inputs.tokenize(prompts)
        read = self._plan_read_points(tokens, layers, points, site)
        values = torch.empty(len(points), len(read.layers), len(tokens), self.d_model)
        # Sorted, so that rows with a common start fall in one part.
        order = sorted(range(len(tokens)), key=lambda index: tokens[index].ids)
        for part in in_parts(order, self.rows_per_call, partial(progress, "capture")):
            for index, row in zip(part, self._engine.capture([Row(tokens[i]) for i in part], read), strict=True):
                values[:, :, index] = torch.stack([row[n].view(len(points), -1) for n in read.layers], dim=1)
        return {point: dict(zip(read.layers, at, strict=True)) for point, at in zip(points, values, strict=True)}

    def _plan_read_points(
        self, tokens: Sequence[Tokens], layers: Sequence[int] | None, points: Sequence[str], site: str = "residual"
    ) -> Read:
        if not points or "all" in points:
            raise InputError("name one or more read points that pool a prompt's tokens, which `all` does not")
        read = replace(self._read(layers, points[0], site), also=tuple(points[1:]))
        for_each_prompt(tokens, read.spans)
        return read

    @property
    def rows_per_call(self) -> int:
        """Enough to fill the device, and few enough for a progress bar to move."""
        return 128 if self._anatomy.device.type == "cpu" else 4096

    def describe(self) -> ModelRecord:
        """Say which model this is. That is quick, as it reads only a sample of the weights."""
        record = describe(
            self._engine, self.tokenizer, self._origin, self._template_options, self.path, self.path_reason
        )
        record.thinking = self.chat.thinking
        record.max_reasoning_tokens = self.max_reasoning_tokens
        # An option can hold a secret, such as a hub token.
        record.backend_options = {name: content_hash(repr(value)) for name, value in self._backend_options.items()}
        return record

    def record(self) -> ModelRecord:
        """Give what a run folder keeps to recognise and reload this model. That reads every weight."""
        record = self.describe()
        record.checksum = self.checksum()
        if record.checksum is None or record.checksum != self._recorded_checksum:
            self._default_norms = None  # They may be those of the model before an edit.
        self._recorded_checksum = record.checksum
        return record

    def checksum(self) -> str | None:
        """Give a hash of all that decides the outputs, or None if foreign hooks do, which cannot be hashed."""
        if first_foreign_hook(self._anatomy.model):
            return None
        live = checksums(self._anatomy.model, self.tokenizer).live
        return self._origin.checksum if self._origin and self._origin.loaded_checksum == live else live

    def _require_as_loaded(self, others: str) -> None:
        """A copy that is loaded elsewhere would silently lack whatever was done to this one."""
        if first_foreign_hook(self._anatomy.model):
            raise InputError(f"{others} its own copy, which would lack this model's hooks")
        if self._origin is None or self.checksum() != self._origin.checksum:
            raise InputError(f"{others} its own copy, so save this model and read it with lab.load, unchanged")

    def default_norms(self) -> list[float]:
        if self._default_norms is None:
            self._default_norms = self.usual_norms()
        return self._default_norms

    def stop_ids(self) -> set[int]:
        """The checkpoint's stop tokens are all that is taken from its generation settings.

        Those of a base checkpoint may lack the tag with which its chat template ends a reply, so that is added.
        """
        sources = (self._anatomy.model.generation_config, self.tokenizer)
        found = (getattr(source, "eos_token_id", None) for source in sources)
        stop_ids = {int(token) for ids in found if ids is not None for token in np.atleast_1d(ids)}
        if stop_ids.isdisjoint(self.chat.closing) and self.chat.end_of_turn is not None:
            stop_ids.add(self.chat.end_of_turn)
        return stop_ids

    def _plan_read(
        self, tokens: Sequence[Tokens], layers: Any, at: At, site: str, new_tokens: int = 0
    ) -> tuple[Read, list[int] | None]:
        """Check what is to be read. Where `at` gives indices, also return each row's position."""
        return locate(replace(self._read_named(layers, "all", site), generating=new_tokens > 0), tokens, at, new_tokens)

    def _read_named(self, layers: Sequence[int | str] | None, at: str, site: str) -> Read:
        """Read at the site that hook names or modules' paths bring."""
        site, resolved = resolve(self._anatomy, None if layers is None else _as_list(layers), site)
        if not resolved:
            raise InputError("layers is empty; name at least one")
        shapes = tuple(find_tap(self._anatomy, site, layer).shape for layer in resolved)
        return Read(tuple(resolved), at, site, shapes=shapes)

    def _read(self, layers: Sequence[int | str] | None, at: str, site: str) -> Read:
        """Read at a site that a study has fixed, and refuse a name from another."""
        numbers = None if layers is None else [self._anatomy.layer(layer, site) for layer in _as_list(layers)]
        return self._read_named(numbers, at, site)

    def _collected(self, read: Read, rows: Sequence[Row], by_row: Sequence[Mapping[Any, Tensor]]) -> Activations:
        by_layer: dict[Any, Any] = {layer: [values[layer] for values in by_row] for layer in read.layers}
        if read.at != "all" and read.site != "pattern":
            for layer, values in by_layer.items():
                by_layer[layer] = torch.stack(values) if values else torch.empty(0, *read.shape(layer))
        return Activations(by_layer, self.n_layers, read.site, [row.tokens for row in rows])

    def _usual_mean(self, point: Point) -> Tensor:
        """Average a site over the bundled prompts' tokens, less each first token, which is unlike the rest."""
        site, layer = point
        read = Read((layer,), "all", site, shapes=(find_tap(self._anatomy, site, layer).shape,))
        by_row = self._engine.capture([Row(tokens) for tokens in self._inputs.calibration()], read)
        return torch.cat([values[layer][1:] for values in by_row]).mean(dim=0)

    def _bind(
        self,
        tokens: Sequence[Tokens],
        edits: Any,
        new_tokens: int = 0,
        read_positions: Sequence[int] | None = None,
        differentiable: bool = False,
    ) -> list[Row]:
        binder = Binder(
            self._anatomy,
            self.tokenizer,
            cache(self._engine.local.projections),
            self.default_norms,
            lambda direction: direction.check(self),
            self._usual_mean,
            new_tokens,
            differentiable,
        )
        bind = LogitBinder(self, binder.bind, new_tokens).bind
        rows = list(map(bind, tokens, edits_by_row(edits, len(tokens))))
        if read_positions is None:
            return rows
        return [replace(row, read_position=position) for row, position in zip(rows, read_positions, strict=True)]


def edits_by_row(edits: Any, n_rows: int) -> list[Any]:
    edits = [] if edits is None else _as_list(edits)
    nested = [isinstance(item, list | tuple) for item in edits]
    if any(nested) and (not all(nested) or len(edits) != n_rows):
        raise InputError(f"edits must be one list for all rows, or {n_rows} lists, one for each row")
    return edits if any(nested) else [edits] * n_rows


def _as_list(values: Any) -> list[Any]:
    """A single value stands for a list of one."""
    several = isinstance(values, Iterable) and not isinstance(values, str) and getattr(values, "ndim", None) != 0
    return list(values) if several else [values]


def require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"expected what lab.load or lab.Model gives, not a {type(model).__name__}")
    return model
