"""Fixtures that put the package in fake_vllm/ in vLLM's place."""

import sys
from importlib import import_module
from pathlib import Path

import pytest

from lab.hooks.backends.vllm.process import Server, VllmError


@pytest.fixture
def vllm(monkeypatch, tmp_path):
    """Give a fresh fake, which a child process finds too."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "fake_vllm")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # The log of a failed start is kept.
    yield import_module("vllm")
    for name in ("vllm", "vllm.lora", "vllm.lora.request"):
        sys.modules.pop(name, None)


@pytest.fixture
def vllm_in_process(vllm, monkeypatch):
    """Run the fake in the test's own process, where it sees the test's GPU and need not import torch again."""

    class SameProcess:
        log = "not kept"

        def __init__(self):
            self.server = Server()
            self.running = True

        def stop(self):
            self.running = False
            if vllm.card:
                vllm.card.vllm_holds = 0

        def call(self, method, *arguments):
            try:
                return getattr(self.server, method)(*arguments)
            except (ValueError, RuntimeError) as error:
                self.stop()
                raise VllmError(str(error)) from error

    monkeypatch.setattr("lab.hooks.backends.vllm.session.VllmProcess", SameProcess)
    return vllm
