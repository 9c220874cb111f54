"""vLLM's process: how it fails, how it is interrupted, and that it ends."""

import gc
import signal
from pathlib import Path

import psutil
import pytest

import lab

pytestmark = pytest.mark.usefixtures("vllm")
NOISE = [lab.WeightNoise(0.1)]


def servers():
    return [child for child in psutil.Process().children() if "lab.hooks.backends.vllm.process" in child.cmdline()]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raises", "Model architectures are not supported"),
        ("worker raises", "torch.OutOfMemoryError: 2 GiB"),
        ("killed", "killed, perhaps for lack of main memory"),
    ],
)
def test_a_failed_start_gives_the_reason_and_can_be_tried_again(model_folder, monkeypatch, fault, reason):
    monkeypatch.setenv("FAKE_VLLM", fault)
    model = lab.load(model_folder, backend="vllm")
    with pytest.raises(lab.InputError, match=f"^vLLM did not start: .*{reason}") as failure:
        model.generate(["Hi"], 2)
    assert Path(str(failure.value).partition("Its log is ")[2]).is_file()
    monkeypatch.setenv("FAKE_VLLM", "works")
    assert model.generate(["Hi"], 2)[0].token_ids == [1, 1]


def test_a_misspelt_option_is_named(model_folder):
    with pytest.raises(lab.InputError, match=r"did not start.*max_lenght"):
        lab.load(model_folder, backend="vllm", backend_options={"max_lenght": 9}).generate(["Hi"])


def test_a_model_without_lora_support_generates_plain_rows(model_folder, monkeypatch):
    monkeypatch.setenv("FAKE_VLLM", "no lora")
    model = lab.load(model_folder, backend="vllm")
    assert model.generate(["Hi"], 2)[0].token_ids == [1, 1]
    with pytest.raises(lab.InputError, match="no LoRA support for this model"):
        model.generate(["Hi"], 2, edits=NOISE)


@pytest.fixture
def interruptible():
    """A job that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_no_request_outlives_an_interrupt(model_folder, monkeypatch, interruptible):
    monkeypatch.setenv("FAKE_VLLM", "interrupted")
    model = lab.load(model_folder, backend="vllm")
    others = set(servers())
    model.generate(["Hi"], 2, edits=NOISE)
    (server,) = set(servers()) - others
    with pytest.raises(KeyboardInterrupt):
        model.generate(["Hi", "Why?"], 2, edits=NOISE)
    assert not server.is_running()
    assert [row.token_ids for row in model.generate(["Hi"], 3, edits=NOISE)] == [[2, 2, 2]]


def test_the_process_ends_with_the_model(model_folder, monkeypatch):
    monkeypatch.setenv("FAKE_VLLM", "works")
    model = lab.load(model_folder, backend="vllm")
    others = set(servers())
    model.generate(["Hi"], 2)
    (server,) = set(servers()) - others
    assert server.environ()["VLLM_NO_USAGE_STATS"] == "1"
    del model
    gc.collect()
    assert not server.is_running()
