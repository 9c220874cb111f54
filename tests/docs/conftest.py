from functools import cache

import pytest
from huggingface_hub import constants

from tests.docs import inputs, sizes, stand_ins


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return cache(lambda depth: stand_ins.build(tmp_path_factory.mktemp("stand-ins"), depth))


@pytest.fixture(scope="session")
def batteries(tmp_path_factory):
    return sizes.quick_batteries(tmp_path_factory.mktemp("batteries"))


@pytest.fixture
def stage(built, batteries, tmp_path, monkeypatch):
    """Moves to an empty folder, and puts into it what a page's examples name."""

    def prepare(page):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)  # An example must never make a paid request.
        sizes.shrink(monkeypatch, batteries)
        stand_ins.put(page, built)
        inputs.put("\n".join(block.text for block in page.blocks))

    return prepare
