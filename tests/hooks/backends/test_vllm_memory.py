"""Full-size models on cards of real sizes, under vLLM's rules on memory. Only the weights' sizes exist."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lab
from lab.hooks.backends.vllm.session import VllmSession
from lab.hooks.introspection.anatomy import Anatomy
from tests.gpu import pretend

GIB = 2**30
# CUDA's own total is a little under the nominal size.
CARDS = {16: 14.6, 24: 22.0, 40: 39.4, 48: 44.3, 80: 79.1, 141: 139.8}
THINKING_ROW = 500 + 2048 + 256


def shape(kind, layers, width, mlp, heads, kv_heads, vocabulary, context, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return AutoConfig.for_model(kind, max_position_embeddings=context, **sizes, **attention, **more)


# Each has its config, and the entries of a rank-1 LoRA on one block: attention's, and then the MLP's.
MODELS = {
    "Qwen2.5-7B": (shape("qwen2", 28, 3584, 18944, 28, 4, 152064, 32768), 22528 + 3 * (3584 + 18944)),
    "Llama-3.1-8B": (shape("llama", 32, 4096, 14336, 32, 8, 128256, 131072), 26624 + 3 * (4096 + 14336)),
    "Llama-2-7B": (shape("llama", 32, 4096, 11008, 32, 32, 32000, 4096), 32768 + 3 * (4096 + 11008)),
    "Qwen3-30B-A3B": (
        shape("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, num_experts=128, moe_intermediate_size=768),
        17408 + 128 * 3 * (2048 + 768),
    ),
}


class Weight:
    """A parameter that has a size and a device, but no values."""

    def __init__(self, nbytes, device):
        self.nbytes = nbytes
        self.data = self
        self.place = torch.device(device)

    device = property(lambda self: self.data.place)
    is_cuda = property(lambda self: self.device.type == "cuda")

    def to(self, device):
        return Weight(self.nbytes, device)

    def cpu(self):
        return self.to("cpu")


class Card:
    def __init__(self, nominal, name, folder):
        config, lora_entries = MODELS[name]
        config.save_pretrained(folder)
        with torch.device("meta"):
            real = Anatomy(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
        self.ours = [Weight(weight.nbytes, "cuda:0") for weight in real.model.parameters()]
        placed = {"model": SimpleNamespace(parameters=lambda: self.ours), "device": torch.device("cuda:0")}
        derived = {name: getattr(real, name) for name in ("dtype", "projections", "fused_experts")}
        self.anatomy = SimpleNamespace(**vars(real) | derived | placed)
        self.total = int(CARDS[nominal] * GIB)
        self.weights = 2 * real.model.num_parameters()
        self.cache_per_token = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * 128
        self.lora_bytes_per_rank = 2 * config.num_hidden_layers * lora_entries
        self.vllm_holds = 0
        self.others_hold = GIB // 2  # Our own CUDA context.

    def free(self):
        ours = sum(weight.nbytes for weight in self.ours if weight.is_cuda)
        return self.total - ours - self.vllm_holds - self.others_hold

    @property
    def holds_our_model(self):
        return all(weight.is_cuda for weight in self.ours)


@pytest.fixture
def machine(vllm_in_process, monkeypatch, tmp_path):
    def build(nominal, name, main_memory=256 * GIB, **options):
        card = Card(nominal, name, tmp_path)
        vllm_in_process.card = card
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (card.free(), card.total))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=main_memory))
        monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
        loaded = {"name": str(tmp_path), "revision": None, "dtype": "bfloat16", "trust_remote_code": False}
        return card, VllmSession(card.anatomy, loaded, options)

    build.started = vllm_in_process.started
    return build


def reply_length(session, row_length):
    with session.turn(row_length):
        return len(session.generate([([1] * 500, {"max_tokens": row_length - 500}, None)])[0])


@pytest.mark.parametrize(
    ("nominal", "name"),
    [
        *((nominal, name) for nominal in (24, 40, 48, 80) for name in ("Qwen2.5-7B", "Llama-3.1-8B", "Llama-2-7B")),
        (80, "Qwen3-30B-A3B"),
        (141, "Qwen3-30B-A3B"),
    ],
)
def test_a_thinking_reply_fits_and_our_own_passes_keep_room(machine, nominal, name):
    card, session = machine(nominal, name)
    for _ in range(2):
        assert reply_length(session, THINKING_ROW) == THINKING_ROW - 500
        assert card.holds_our_model
        assert card.free() > 3 * GIB
    assert len(machine.started) == 1


@pytest.mark.parametrize("nominal", [24, 40])
def test_the_fake_refuses_a_share_of_what_our_copy_leaves(machine, nominal):
    card, _ = machine(nominal, "Qwen2.5-7B")
    _, session = machine(nominal, "Qwen2.5-7B", gpu_memory_utilization=0.6 * card.free() / card.total)
    with pytest.raises(lab.InputError, match="No available memory"):
        reply_length(session, 600)


def test_the_fake_refuses_a_whole_context_that_its_cache_cannot_hold(machine):
    card, session = machine(24, "Llama-3.1-8B", max_model_len=None)
    with pytest.raises(lab.InputError, match="To serve at least one request"):
        reply_length(session, 600)
    assert card.holds_our_model


@pytest.mark.parametrize(("nominal", "side_by_side"), [(24, False), (40, False), (48, True), (80, True)])
def test_both_copies_stay_only_on_a_large_card(machine, nominal, side_by_side):
    card, session = machine(nominal, "Llama-3.1-8B")
    with session.turn(THINKING_ROW):
        assert card.holds_our_model == side_by_side


def test_longer_rows_get_a_larger_cache(machine):
    _, session = machine(48, "Llama-3.1-8B")
    reply_length(session, 600)
    reply_length(session, THINKING_ROW)
    assert len(machine.started) == 1
    assert session.max_model_len < 131_000
    assert reply_length(session, 131_000) == 131_000 - 500
    assert len(machine.started) == 2


def test_vllm_starts_again_when_something_took_its_memory_between_turns(machine):
    card, session = machine(40, "Qwen2.5-7B")
    reply_length(session, 600)
    card.others_hold += 4 * GIB  # A local judge, say.
    assert reply_length(session, 600) == 100
    assert card.holds_our_model


def test_our_weights_return_after_an_interrupt(machine):
    card, session = machine(24, "Qwen2.5-7B")
    with pytest.raises(KeyboardInterrupt), session.turn(600):
        assert not card.holds_our_model
        raise KeyboardInterrupt
    assert card.holds_our_model
    assert card.free() > 0


@pytest.mark.parametrize(
    ("nominal", "settings", "cause"),
    [
        (16, {}, r"needs about \d+\.\d GiB.*tensor_parallel_size"),
        (24, {"main_memory": 16 * GIB}, r"needs \d+ GiB of main memory"),
        (24, {"tensor_parallel_size": 2}, "ask for 2 GPUs, and this machine has 1"),
    ],
)
def test_what_cannot_fit_is_refused_before_vllm_starts(machine, nominal, settings, cause):
    with pytest.raises(lab.InputError, match=cause):
        _, session = machine(nominal, "Llama-2-7B", **settings)
        reply_length(session, 600)
    assert not machine.started


def test_a_real_model_is_unchanged_by_a_turn(vllm_in_process, model_folder, monkeypatch):
    sizes = {"weights": 0, "lora_bytes_per_rank": 0, "cache_per_token": 1}
    vllm_in_process.card = SimpleNamespace(total=8 * GIB, free=lambda: 8 * GIB, **sizes)
    answer = vllm_in_process.LLM.answer
    devices_in_turn = set()

    def watch(*arguments):
        devices_in_turn.update(weight.device.type for weight in model.hf_model.parameters())
        return answer(*arguments)

    monkeypatch.setattr(vllm_in_process.LLM, "answer", watch)
    with pretend.gpus(1), patch.object(torch.cuda, "mem_get_info", return_value=(4 * GIB, 8 * GIB)):
        model = lab.load(model_folder, backend="vllm", backend_options={"gpu_memory_utilization": 0.9})
        before = model.logprobs(["Hi"], ["there"])[0]
        model.generate(["Hi", "Why?"], 2, edits=[[], [lab.WeightNoise(0.1)]])
        assert devices_in_turn == {"cpu"}
        assert all(weight.is_cuda for weight in model.hf_model.parameters())
        assert model.logprobs(["Hi"], ["there"])[0].equal(before)
