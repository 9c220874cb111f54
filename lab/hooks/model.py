"""The model as users meet it: capture, score and generate, each with edits per row.

Every call takes the same steps. It tokenises the prompts (`chat/`), checks the edits and reads against the model and
makes a row of each prompt (`binding/`), and has the engine run the rows (`engine/`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from lab.errors import InputError
from lab.files.usable import Usable
from lab.hooks import calibration, logits
from lab.hooks.activations import Activations
from lab.hooks.attention.packed import Packed
from lab.hooks.binding import read_plans
from lab.hooks.binding.binder import Binder, edits_by_row
from lab.hooks.chat.inputs import Generation, Generations, Input, Inputs, for_each_prompt, require_reply
from lab.hooks.chat.reasoning import ReplyLimits
from lab.hooks.chat.stop_strings import stop_strings_by_row
from lab.hooks.chat.tokens import ChatEncoder, Tokens
from lab.hooks.checkpoints.baking import Baker
from lab.hooks.checks import float_dtype, one_or_several, whole
from lab.hooks.edits import Edit, Edits
from lab.hooks.engine.local import LocalEngine
from lab.hooks.engine.protocol import Engine
from lab.hooks.engine.reads import At, Read, locate
from lab.hooks.engine.replies import ParsedReply, generate_replies
from lab.hooks.engine.rows import Row
from lab.hooks.engine.sampling import with_sampling
from lab.hooks.introspection import identity
from lab.hooks.introspection.anatomy import Anatomy, Projection
from lab.hooks.introspection.foreign_hooks import first_foreign_hook
from lab.hooks.introspection.interop import plain_model
from lab.hooks.metrics import Metric, token_ids
from lab.hooks.sites import Site
from lab.hooks.storage.row_hashes import hash_edits
from lab.hooks.storage.shards import capture_to
from lab.progress import Progress, in_parts, silent
from lab.runs.manifest import ModelRecord

T = TypeVar("T")

# Enough for a thinking model on an everyday request. Each token of it takes room in the cache of every row.
MAX_REASONING_TOKENS = 2048
# Enough rows to fill the device, and few enough for a progress bar to move.
_ROWS_PER_CPU_CALL = 128
_ROWS_PER_GPU_CALL = 4096


class Model:
    """Wrap a transformers causal language model, with or without PEFT. No call leaves that model changed.

    Use `lab.load` for a model that you have not loaded yet.

    Args:
        hf_model: A model from transformers, PEFT, nnsight or TransformerLens.
        tokenizer: Its tokenizer. A model from nnsight or TransformerLens brings one. Without any, prompts must be
            token ids.
        template_options: Passed to the chat template. Thinking is switched off unless they say otherwise.
        max_reasoning_tokens: How many tokens a model that thinks may reason for, on top of `max_new_tokens`.
        packed: Run a batch as one sequence without padding, if the model allows that. The results are the same.
        token_budget: The most tokens in one batch. The default follows from the free memory.

    Attributes:
        hf_model: The wrapped model.
        tokenizer: The tokenizer, or None.
        chat: Turns chats into token ids, and ids back into text.
        n_layers: The number of blocks.
        d_model: The width of the residual stream.

    Example:
        model = lab.Model(AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name))
    """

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
        self.hf_model, self.tokenizer = plain_model(hf_model, tokenizer)
        if token_budget is not None:
            token_budget = whole(token_budget, "token_budget", least=1)
        self._anatomy = Anatomy(self.hf_model)
        self.n_layers = self._anatomy.n_layers
        self.d_model = self._anatomy.d_model
        self.max_reasoning_tokens = whole(max_reasoning_tokens, "max_reasoning_tokens", least=0)
        self.chat = ChatEncoder(self.tokenizer, template_options or {})
        self._inputs = Inputs(self.chat, self._anatomy)
        self._engine: Engine = LocalEngine(self._anatomy, packed, token_budget)
        # `lab.load` fills in these two.
        self._origin: identity.Origin | None = None
        self._backend_options: Mapping[str, Any] = {}
        self._default_norms: list[float] | None = None
        self._recorded_checksum: str | None = None

    def __repr__(self) -> str:
        kind = type(self._anatomy.model).__name__
        path, reason = self._path_and_reason()
        return f"Model({kind}, {self.n_layers} layers, width {self.d_model}, {path} path: {reason})"

    # Running the model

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
            prompts: Strings, chats or token ids. A reply in a prompt is a prefill, which the model continues.
            max_new_tokens: Limits the answer. A thinking model's reasoning has its own limit, and is kept apart.
            temperature: 0 is greedy, and any other value draws from the softmax.
            seed: With the prompt, it decides a row's draws.
            edits: Edits of activations, weights or logits.
            top_p: Draw from the fewest tokens whose probability reaches this, after temperature and `top_k`.
            top_k: Draw from this many of the likeliest tokens.
            stop: Strings that end the answer. The text ends before the first of them.
            layers: The layers whose activations each generation carries. They are read during the same passes.
            at: The tokens at which to read, as in `capture`.
            site: The site at which to read, as in `capture`.

        Returns:
            A `Generation` for each prompt.

        Example:
            model.generate(["Name a fruit."], 30, temperature=1.0, top_p=0.95, stop=["."])[0].text
        """
        max_new_tokens = whole(max_new_tokens, "max_new_tokens", least=1)
        tokenized = [tokens.opened() for tokens in self._inputs.tokenize(prompts, new_tokens=max_new_tokens)]
        read = None
        read_positions = None
        if layers is not None:
            read, read_positions = read_plans.plan_read(self._anatomy, tokenized, layers, at, site, max_new_tokens)
        rows = self._bind(tokenized, edits, max_new_tokens, read_positions)
        rows = with_sampling(rows, temperature, seed, top_k, top_p)
        stop_strings = stop_strings_by_row(stop, len(rows), self.tokenizer)
        limits = ReplyLimits(max_new_tokens, self.max_reasoning_tokens)
        replies = generate_replies(
            self._engine, rows, self.chat.reply_format, limits, self.stop_ids(), stop_strings, read
        )
        return Generations(self._generation(row, reply, read) for row, reply in zip(rows, replies, strict=True))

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
            edits: One list for all prompts, or one list for each prompt.
            site: Where in each layer to read, such as "residual", "head", "neuron" or "pattern".
            out: A folder to which the activations go as they come. They are then read from it when asked for.
            progress: Is told of each shard that is written.

        Returns:
            For each layer, a float32 tensor [prompts, *one token's shape] on the CPU. With `at="all"` it is a list
            with [tokens, *that shape] for each prompt. Patterns always come as a list.

        Example:
            heads = model.capture(prompts, layers=[9], site="head")[9]  # [prompts, heads, head size]
        """
        tokenized = self._inputs.tokenize(prompts)
        plan = read_plans.plan_read(self._anatomy, tokenized, layers, at, site)
        rows = self._bind(tokenized, edits, read_positions=plan.positions)
        if out is not None:
            return capture_to(out, rows, plan.read, self._engine.capture, self.record(), progress)
        return read_plans.collect(plan.read, rows, self._engine.capture(rows, plan.read), self.n_layers)

    def logits(
        self,
        prompts: Sequence[Input],
        at: At = "last_prompt",
        edits: Edits = (),
        tokens: Sequence[str | int] | None = None,
    ) -> Any:
        """Compute the logits for the next token.

        Args:
            prompts: Strings, chats, lists of token ids, or earlier generations.
            at: The token after which to read, as in `capture`. A mean read point gives the mean of the logits.
            edits: One list for all prompts, or one list for each prompt.
            tokens: The tokens whose logits you want, as text or ids. Only those are computed. The default is all.

        Returns:
            A float32 tensor [prompts, vocabulary] or [prompts, len(tokens)] on the CPU. With `at="all"` it is a list
            with [prompt's tokens, ...] for each prompt.

        Example:
            mary, john = model.logits(["When Mary and John met, John waved to"], tokens=[" Mary", " John"])[0]
        """
        if isinstance(tokens, str) or (tokens is not None and not len(tokens)):
            raise InputError("tokens is a list of one or more tokens; put a single one in brackets")
        vocabulary = None if tokens is None else token_ids(tokens, self.chat, self.vocab_size)
        tokenized = self._inputs.tokenize(prompts)
        read, read_positions = locate(Read((), "all"), tokenized, at)
        rows = self._bind(tokenized, edits, read_positions=read_positions)
        logits_by_row = self._engine.logits(rows, read, vocabulary)
        if read.at == "all":
            return logits_by_row
        if not logits_by_row:
            return torch.empty(0, self.vocab_size if vocabulary is None else len(vocabulary))
        return torch.stack([row_logits.mean(dim=0) for row_logits in logits_by_row])

    def logprobs(
        self, prompts: Sequence[Input], replies: Sequence[str | Sequence[int]] | None = None, edits: Edits = ()
    ) -> list[Tensor]:
        """Compute the log-probability of each token of each reply.

        Args:
            prompts: Strings, chats or lists of token ids. Without `replies`, they must be earlier generations or
                chats that end in a reply.
            replies: A reply for each prompt, as text or token ids.
            edits: One list for all prompts, or one list for each prompt.

        Returns:
            For each prompt, a tensor with the log-probability of each of its reply's tokens.

        Example:
            model.logprobs(["Name a fruit."], ["An apple."])[0].sum()
        """
        tokenized = self._inputs.tokenize(prompts, replies)
        for_each_prompt(tokenized, require_reply)
        return self._engine.logprobs(self._bind(tokenized, edits))

    def choices(
        self, prompts: Sequence[Input], options: Sequence[str] | Sequence[Sequence[str]], edits: Edits = ()
    ) -> Tensor:
        """Score texts that might follow each prompt. The prompt runs once for all of them.

        Args:
            prompts: Strings, chats or lists of token ids. A reply in a prompt is a prefill.
            options: The texts, exactly as they would follow, or one list of texts for each prompt.
            edits: One list for all prompts, or one list for each prompt.

        Returns:
            A tensor [prompts, options] with the summed log-probability of each option's tokens.

        Example:
            chances = model.choices(questions, [" (A)", " (B)"]).softmax(dim=1)
        """
        tokenized = self._inputs.tokenize(prompts)
        answers_by_prompt = logits.with_options(self.chat, tokenized, options)
        answers: list[Tokens] = []
        answer_edits = []
        for prompt_answers, prompt_edits in zip(answers_by_prompt, edits_by_row(edits, len(tokenized)), strict=True):
            answers += self._inputs.tokenize(prompt_answers)  # This checks that each still fits the context.
            answer_edits += [prompt_edits] * len(prompt_answers)
        scores = [float(logprobs.sum()) for logprobs in self.logprobs(answers, edits=answer_edits)]
        n_options = len(answers_by_prompt[0]) if answers_by_prompt else len(options)
        return torch.tensor(scores).view(len(tokenized), n_options)

    def measure(
        self, prompts: Sequence[Input], metric: Metric, edits: Edits = (), index: Sequence[int] | None = None
    ) -> Tensor:
        """Evaluate a metric at each row's last prompt token, without keeping the logits.

        Args:
            prompts: Strings, chats or lists of token ids.
            metric: A `LogitDiff`, or a function of the logits [rows, vocabulary] and each row's prompt number.
            edits: One list for all rows, or one list for each row.
            index: Each row's prompt number, for a sweep that repeats its prompts. The default is the row's place.

        Returns:
            A tensor with one number for each row.

        Example:
            model.measure(prompts, lab.LogitDiff(" Mary", " John"), edits=[lab.Ablate(9, units=[9])])
        """
        rows = self._bind(self._inputs.tokenize(prompts), edits)
        bound_metric, prompt_numbers = logits.bind_metric_to_rows(metric, self.chat, self.vocab_size, len(rows), index)
        return logits.measure(self._engine, rows, bound_metric, prompt_numbers)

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
        """Compute the gradient of each row's metric with respect to that row's activations, in one backward pass.

        Args:
            prompts: Strings, chats or lists of token ids.
            metric: A `LogitDiff` or a function, as in `measure`.
            layers: The layers, as in `capture`.
            at: The tokens, as in `capture`. A mean read point gives the mean gradient.
            site: Where in each layer, as in `capture`.
            edits: One list for all rows, or one list for each row.
            index: Each row's prompt number, as in `measure`.
            direct: Follow only the residual stream, straight to the logits, with each norm's scale held constant.
                Gradient times activation is then a head's or an MLP's direct logit attribution.

        Returns:
            The gradients, shaped as `capture` shapes the activations.

        Example:
            gradients = model.activation_gradients(prompts, lab.LogitDiff(" Mary", " John"), [9], site="head")
        """
        tokenized = self._inputs.tokenize(prompts)
        plan = read_plans.plan_read(self._anatomy, tokenized, layers, at, site)
        rows = self._bind(tokenized, edits, read_positions=plan.positions)
        bound_metric, prompt_numbers = logits.bind_metric_to_rows(metric, self.chat, self.vocab_size, len(rows), index)
        gradients = logits.activation_gradients(self._engine, rows, plan.read, bound_metric, prompt_numbers, direct)
        return read_plans.collect(plan.read, rows, gradients, self.n_layers)

    def usual_norms(
        self, prompts: Sequence[Input] | None = None, statistic: Literal["median", "mean"] = "median"
    ) -> list[float]:
        """Measure how long the residual stream's vectors usually are, which gives a scale for steering and noise.

        Args:
            prompts: The prompts whose tokens are measured. The default is eight bundled prompts.
            statistic: "median" leaves out each prompt's first token, whose norm can be a hundred times that of the
                rest. "mean" takes all tokens.

        Returns:
            One norm for each layer.

        Example:
            lab.Steer(vector / vector.norm(), 12, scale=0.5 * model.usual_norms()[12])
        """
        if statistic not in ("median", "mean"):
            raise InputError(f"unknown statistic {statistic!r}; choose median or mean")
        tokenized = self._inputs.calibration() if prompts is None else self._inputs.tokenize(prompts)
        if not tokenized:
            raise InputError("usual_norms needs at least one prompt")
        return calibration.usual_norms(self._engine, tokenized, statistic)

    def bake(self, edits: Sequence[Edit], out: str | Path, *, dtype: str | torch.dtype | None = None) -> Path:
        """Write the edited model as a checkpoint that stock transformers loads. This model stays as it is.

        Args:
            edits: A list of `Adapter`, `WeightNoise`, `ProjectOut` and `Ablate` edits. A loaded adapter is merged too.
            out: A new or empty folder.
            dtype: The dtype of the saved weights. The default is the model's.

        Returns:
            The folder. It is written only if the checkpoint, loaded again, gives the edited model's logits.

        Example:
            model.bake(direction.project_out_everywhere(model, layer=12), "without-direction")
        """
        saved_dtype = self.dtype if dtype is None else float_dtype(dtype)
        revision = self._origin.revision if self._origin else None
        baker = Baker(self._engine, self._inputs, self._bind, self.tokenizer, revision)
        return baker.bake([] if edits is None else one_or_several(edits), out, saved_dtype)

    # Tokenising

    def tokenize(self, prompt: Input, reply: Any = None, new_tokens: int = 0) -> Tokens:
        """Tokenise one prompt as every other method does.

        Args:
            prompt: A string, a chat, a list of token ids or an earlier generation.
            reply: A reply to put after it, as text or token ids.
            new_tokens: How many more tokens must still fit the model's context.

        Returns:
            The token ids, with the spans of the prompt and the reply. Other methods take this as a prompt.

        Example:
            model.tokenize("When Mary and John met").find("Mary")
        """
        return self._inputs.tokenize_one(prompt, reply, new_tokens)

    def tokenize_all(
        self, prompts: Sequence[Input], replies: Sequence[Any] | None = None, new_tokens: int = 0
    ) -> list[Tokens]:
        """Tokenise several prompts. An error names the prompt at fault.

        Args:
            prompts: Prompts of any form that `tokenize` takes.
            replies: A reply for each prompt.
            new_tokens: How many more tokens must still fit the model's context.

        Returns:
            The tokens of each prompt.

        Example:
            lengths = [len(tokens.ids) for tokens in model.tokenize_all(prompts)]
        """
        return self._inputs.tokenize(prompts, replies, new_tokens)

    def tokenize_usable(self, prompts: Sequence[Input], source: str, new_tokens: int = 0) -> Usable[Tokens]:
        """Tokenise several prompts, and leave out those that are empty or do not fit the model's context.

        Args:
            prompts: Prompts of any form that `tokenize` takes.
            source: What messages call these prompts, such as "the training chats".
            new_tokens: How many more tokens must still fit the model's context.

        Returns:
            The usable prompts' tokens as `values`, with a record of those that were left out.

        Example:
            tokenized = model.tokenize_usable(lab.read_prompts("prompts.jsonl"), "the prompts").values
        """
        return self._inputs.tokenize_usable(prompts, source, new_tokens)

    # Facts about the model

    @property
    def device(self) -> torch.device:
        """The device that holds the embedding, or the CPU if that is offloaded."""
        return self._anatomy.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model computes in."""
        return self._anatomy.dtype

    @property
    def vocab_size(self) -> int:
        """The number of token embeddings, which may exceed the tokenizer's number of tokens."""
        return self._anatomy.vocab_size

    @property
    def context_length(self) -> int | None:
        """The most tokens that a prompt and its reply may have, or None if the model states no limit."""
        return self._anatomy.context

    @property
    def has_rotary_positions(self) -> bool:
        """Whether the model rotates its queries and keys by their positions."""
        return self._anatomy.is_rotary

    @property
    def has_rms_norm(self) -> bool:
        """Whether the blocks normalise with RMSNorm."""
        return any("RMSNorm" in type(module).__name__ for module in self._anatomy.blocks[0].modules())

    @property
    def n_block_parameters(self) -> int:
        """The number of parameters in the blocks, which leaves out the embedding and the head."""
        return sum(weight.numel() for weight in self._anatomy.blocks.parameters())

    @property
    def path(self) -> Literal["packed", "padded"]:
        """How batches run: "packed" into one sequence, or "padded", which is slower and gives the same results."""
        path, _ = self._path_and_reason()
        return path

    @property
    def path_reason(self) -> str:
        """Why the model takes that path."""
        _, reason = self._path_and_reason()
        return reason

    def site_shape(self, site: Site, layer: int | str) -> tuple[int, ...]:
        """Look up the shape of one token's value at a site. A site that the layer lacks is refused.

        Args:
            site: The site.
            layer: A layer's number, a hook name or a module's path.

        Returns:
            The shape. That of a pattern is (heads,), because its number of keys depends on the prompt.

        Example:
            n_heads, head_size = model.site_shape("head", 9)
        """
        return read_plans.read_layers(self._anatomy, [layer], site).shapes[0]

    def projections(self) -> Mapping[str, Projection]:
        """List the linear layers that `WeightNoise` and `Adapter` can change.

        Returns:
            For each one's name, its `module` and its numbers of `inputs` and `outputs`.

        Example:
            model.projections()["model.layers.0.mlp.down_proj"].inputs
        """
        return self._engine.local.projections()

    def stop_ids(self) -> set[int]:
        """List the tokens that end a reply. Nothing else is taken from the checkpoint's generation settings.

        Returns:
            The end tokens of the checkpoint and of the tokenizer. If none of them is how the chat template ends a
            reply, as in many base models, the template's end tag is added.

        Example:
            model.tokenizer.convert_ids_to_tokens(list(model.stop_ids()))
        """
        stop_ids: set[int] = set()
        for source in (self._anatomy.model.generation_config, self.tokenizer):
            end_ids = getattr(source, "eos_token_id", None)
            if end_ids is not None:
                stop_ids.update(int(token) for token in np.atleast_1d(end_ids))
        if stop_ids.isdisjoint(self.chat.closing) and self.chat.end_of_turn is not None:
            stop_ids.add(self.chat.end_of_turn)
        return stop_ids

    # For writing a study: checks before the work, the work in parts, and what a run folder records

    def layer_number(self, layer: int | str, site: str = "residual") -> int:
        """Give a layer's number, counted from 0, and refuse a layer that the model lacks.

        Args:
            layer: A number, which may be negative, or a hook name.
            site: The site at which a hook name must be.

        Returns:
            The layer's number, counted from 0.

        Example:
            last_layer = model.layer_number(-1)
        """
        return self._anatomy.layer(layer, site)

    def layer_numbers(self, layers: Sequence[int | str] | None, site: str = "residual") -> tuple[int, ...]:
        """Give several layers' numbers, counted from 0, and refuse a layer that the model lacks.

        Args:
            layers: Numbers or hook names. None stands for every layer that has the site.
            site: The site that each layer must have.

        Returns:
            The layers' numbers, counted from 0, without repeats.

        Example:
            model.layer_numbers([3, -1, "blocks.12.hook_resid_post"])
        """
        return read_plans.read_layers_at_site(self._anatomy, layers, site).layers

    def check_read_points(self, tokens: Sequence[Tokens], points: Sequence[str]) -> None:
        """Refuse a read point that `capture_points` would refuse, without running the model.

        Args:
            tokens: Tokenised prompts.
            points: The names of read points.

        Example:
            model.check_read_points(model.tokenize_all(chats), ["end_of_system", "mean_response"])
        """
        read_plans.plan_pooled_reads(self._anatomy, tokens, [0], points)

    def capture_points(
        self,
        prompts: Sequence[Input],
        layers: Sequence[int],
        points: Sequence[str],
        progress: Progress,
        site: str = "residual",
    ) -> dict[str, dict[int, Tensor]]:
        """Read activations at several read points, in one pass over the prompts.

        Args:
            prompts: Strings, chats, lists of token ids, or earlier generations.
            layers: The layers to read.
            points: The names of read points. "all" is not allowed.
            progress: Is told of each part of the prompts that is done.
            site: A site of the residual stream's width.

        Returns:
            For each read point and layer, a float32 tensor [prompts, d_model] on the CPU.

        Example:
            model.capture_points(chats, [12], ["last_prompt", "mean_response"], progress)["mean_response"][12]
        """
        tokenized = self._inputs.tokenize(prompts)
        read = read_plans.plan_pooled_reads(self._anatomy, tokenized, layers, points, site)
        values = torch.empty(len(points), len(read.layers), len(tokenized), self.d_model)
        # Sorting puts prompts with a common prefix into one part, where they share work.
        order = sorted(range(len(tokenized)), key=lambda index: tokenized[index].ids)
        for part in in_parts(order, self.rows_per_call, partial(progress, "capture")):
            captured = self._engine.capture([Row(tokenized[index]) for index in part], read)
            for index, by_layer in zip(part, captured, strict=True):
                at_points = [by_layer[layer].view(len(points), -1) for layer in read.layers]
                values[:, :, index] = torch.stack(at_points, dim=1)
        return {
            point: dict(zip(read.layers, point_values, strict=True))
            for point, point_values in zip(points, values, strict=True)
        }

    def reply_distributions(self, prompts: Sequence[Input]) -> list[Tensor]:
        """Compute the whole distribution from which each token of each reply would be drawn.

        Args:
            prompts: Earlier generations, or chats that end in a reply.

        Returns:
            For each prompt, log-probabilities [reply tokens, vocabulary] on the model's device.

        Example:
            logprobs = model.reply_distributions(model.generate(prompts))[0]
        """
        rows = [Row(tokens) for tokens in self._inputs.tokenize(prompts)]
        return self._engine.local.distributions(rows)

    def default_norms(self) -> list[float]:
        """Return `usual_norms()`, which is measured once and then remembered. `ActivationNoise` scales by these.

        Returns:
            One norm for each layer.

        Example:
            noise_length = 0.5 * model.default_norms()[12]
        """
        if self._default_norms is None:
            self._default_norms = self.usual_norms()
        return self._default_norms

    @property
    def rows_per_call(self) -> int:
        """How many rows a study should pass in one call, to fill the device and still show progress."""
        return _ROWS_PER_CPU_CALL if self.device.type == "cpu" else _ROWS_PER_GPU_CALL

    @property
    def workers(self) -> int:
        """How many of the tasks of `run_tasks` can run at once, which is 1 unless the model is on a cluster."""
        return self._engine.workers

    def run_tasks(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Run functions on the cluster's workers, or in this process if the model is not on a cluster.

        Args:
            tasks: Functions without arguments.

        Returns:
            An iterator of each task's index and result. On a cluster they finish in any order.

        Example:
            replies = dict(model.run_tasks([partial(model.generate, part) for part in parts]))
        """
        return self._engine.run_tasks(tasks)

    def describe(self) -> ModelRecord:
        """Say which model this is. That is quick, because only a sample of the weights is read.

        Returns:
            The model's name, adapter, fingerprint, dtype and other settings. It has no checksum.

        Example:
            model.describe().fingerprint
        """
        path, reason = self._path_and_reason()
        execution = identity.Execution(
            path=path,
            path_reason=reason,
            backend=self._engine.backend,
            backend_options=self._backend_options,
            template_options=self.chat.template_options,
            thinking=self.chat.thinking,
            max_reasoning_tokens=self.max_reasoning_tokens,
        )
        return identity.describe(self._anatomy, self.tokenizer, self._origin, execution)

    def checksum(self) -> str | None:
        """Hash all that decides the model's outputs. That reads every weight.

        Returns:
            The hash, or None if the model has hooks of your own, which cannot be hashed.

        Example:
            is_unchanged = model.checksum() == earlier_checksum
        """
        return identity.checksum(self._anatomy.model, self.tokenizer, self._origin)

    def record(self) -> ModelRecord:
        """Make the record by which a run folder recognises this model and loads it again. That reads every weight.

        Returns:
            What `describe` gives, with the checksum filled in.

        Example:
            STUDY.run(compute, out, model=tuned, base=base.record())
        """
        record = self.describe()
        record.checksum = self.checksum()
        if record.checksum is None or record.checksum != self._recorded_checksum:
            self._default_norms = None  # They may have been measured before the weights changed.
        self._recorded_checksum = record.checksum
        return record

    def edits_hash(self, prompts: Sequence[Input], edits: Edits, new_tokens: int = 0) -> str | None:
        """Hash what edits do to these prompts, so that a run folder can tell whether they have changed.

        Args:
            prompts: The prompts that the edits are for.
            edits: One list for all prompts, or one list for each prompt.
            new_tokens: How many tokens will be generated.

        Returns:
            The hash, or None if an edit is an `Apply` or changes the logits, because those cannot be hashed.

        Example:
            STUDY.run(compute, out, model=model, hashes={"edits": model.edits_hash(prompts, edits)})
        """
        rows = self._bind(self._inputs.tokenize(prompts), edits, new_tokens)
        if any(row.logit_changes for row in rows):
            return None
        return hash_edits(rows)

    # Steps that the rest of the core shares

    def _bind(
        self,
        tokens: Sequence[Tokens],
        edits: Any,
        new_tokens: int = 0,
        read_positions: Sequence[int] | None = None,
        differentiable: bool = False,
    ) -> list[Row]:
        """Check the edits against this model, and make a row of each prompt and its edits."""
        binder = Binder(
            self._engine.local,
            self.tokenizer,
            usual_norms=self.default_norms,
            usual_mean=lambda point: calibration.usual_mean(self._engine, self._inputs.calibration(), point),
            check_direction=lambda direction: direction.check(self),
            new_tokens=new_tokens,
            differentiable=differentiable,
        )
        return binder.bind_rows(tokens, edits, read_positions)

    def _generation(self, row: Row, reply: ParsedReply, read: Read | None) -> Generation:
        parser = reply.parser
        answered = parser.reached_answer(reply.stopped)
        tokens = row.tokens.answered(parser.ids)
        activations = None
        if read is not None:
            # A copy, so that one generation does not keep its whole batch's activations in memory.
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

    def _path_and_reason(self) -> tuple[Literal["packed", "padded"], str]:
        hook = first_foreign_hook(self._anatomy.model)
        if hook is not None:
            return "padded", f"it has {hook}, so each row runs alone, as in stock transformers"
        engine = self._engine.local
        return "packed" if isinstance(engine.path, Packed) else "padded", engine.reason

    def _require_as_loaded(self, who_loads: str) -> None:
        identity.require_as_loaded(self._anatomy.model, self.tokenizer, self._origin, who_loads)


def require_model(model: Any) -> Model:
    """Refuse anything but a `Model`, such as the transformers model that it should wrap."""
    if not isinstance(model, Model):
        raise InputError(f"expected what lab.load or lab.Model gives, not a {type(model).__name__}")
    return model
