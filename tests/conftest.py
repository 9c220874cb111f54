import copy
import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model

import lab
from tests import tiny
from tests.fuzzing import small


def pytest_collection_finish():
    """Keep the garbage collector from walking through the libraries' millions of objects again and again."""
    gc.freeze()


@pytest.fixture(params=["packed", "padded"])
def wrap(request):
    """Wraps a model on each path in turn."""

    def build(hf, tokenizer=None, **options):
        model = lab.Model(hf, tokenizer or tiny.tokenizer(), packed=request.param == "packed", **options)
        assert model.path == request.param
        return model

    return build


@pytest.fixture
def model():
    return lab.Model(tiny.hf_model(), tiny.tokenizer())


@pytest.fixture(scope="session")
def smollm():
    return lab.load(tiny.SMOLLM, device="cpu")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.hf_model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def save_lora(tmp_path):
    """Saves a random, non-zero LoRA with PEFT itself."""

    def save(hf, name="lora", seed=0, **settings):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings)
            get_peft_model(copy.deepcopy(hf), config).save_pretrained(tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture(scope="session")
def fuzzed(model_folder, tmp_path_factory):
    """The folder of a finished run. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("fuzzed")
    small.fuzz(lab.load(model_folder, device="cpu"), folder)
    return folder
