"""A real Ray cluster on loopback schedules three logical GPUs, and each process computes on pretend ones."""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pandas as pd
import pytest
import torch

import lab
from lab.hooks.backends.ray.connection import connected
from lab.hooks.backends.ray.pool import _Worker
from lab.hooks.backends.ray.reservation import Reservation
from tests import tiny
from tests.gpu import pretend
from tests.leakage import toy

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are pretended")
PROMPTS = ["Hi", "Why not?", "Name a fruit.", "Count"]


@pytest.fixture(scope="module", autouse=True)
def logical_gpus():
    class PretendWorker(_Worker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.gpus = pretend.gpus(len(ray.get_gpu_ids()))
            self.gpus.__enter__()

    with (
        patch.object(ray, "init", partial(ray.init, num_gpus=3)),
        patch("lab.hooks.backends.ray.pool._Worker", PretendWorker),
        connected("local"),
    ):
        yield


def gpus_of_workers(spread):
    """Return, for each worker, the GPUs that Ray gave it and the devices that hold its weights."""

    def look():
        devices = {str(weight.device) for weight in spread.hf_model.parameters()}
        return os.environ["CUDA_VISIBLE_DEVICES"], devices

    # Every worker is free, so each gets one task.
    return dict(answer for _, answer in spread._engine.run_tasks([look] * spread._engine.workers))


def test_no_worker_gets_the_gpu_of_this_process(model_folder):
    with pretend.gpus(3), lab.Cluster() as cluster:
        model = lab.load(model_folder, dtype="float32", device="cuda:1")
        spread = cluster.spread(model)
        assert gpus_of_workers(spread) == {"0": {"cuda:0"}, "2": {"cuda:0"}}
        assert spread.generate(PROMPTS, 4) == model.generate(PROMPTS, 4)
        cluster.spread(lab.load(model_folder, dtype="float32", device="cuda:0"))
        assert gpus_of_workers(spread) == {"2": {"cuda:0"}}


def test_a_small_model_that_auto_has_spread_takes_one_gpu_a_worker(model_folder):
    with pretend.gpus(3), lab.Cluster() as cluster:
        model = lab.load(model_folder, device="auto")
        assert len({weight.device for weight in model.hf_model.parameters()}) > 1
        workers = gpus_of_workers(cluster.spread(model))
        assert workers == {gpu: {"cuda:0"} for gpu in "012" if gpu != str(model._anatomy.device.index)}


def test_a_process_with_no_gpu_puts_the_workers_on_gpus(model_folder, caplog, tmp_path):
    model = lab.load(model_folder)
    edits = [lab.WeightNoise(0.05), lab.Steer(torch.ones(tiny.WIDTH), 1)]
    battery = toy.battery(tmp_path / "toy")
    with lab.Cluster(workers=2) as cluster:
        spread = cluster.spread(model)
        assert list(gpus_of_workers(spread).values()) == [{"cuda:0"}] * 2
        lab.matrix(spread, battery, tmp_path / "spread", rows=["a", "e"], columns=["k"], general=PROMPTS)
        ours = spread.capture(PROMPTS, edits=edits)
    torch.testing.assert_close(dict(ours), dict(model.capture(PROMPTS, edits=edits)), atol=1e-4, rtol=1e-4)
    lab.matrix(model, battery, tmp_path / "alone", rows=["a", "e"], columns=["k"], general=PROMPTS)
    cells = [pd.read_csv(tmp_path / name / "cells.csv") for name in ("spread", "alone")]
    pd.testing.assert_frame_equal(*cells, atol=2e-3, rtol=1e-3)
    assert "each worker takes one of the cluster's GPUs" in caplog.text


def test_a_worker_spreads_its_copy_over_the_gpus_that_were_asked_for(model_folder):
    with lab.Cluster(gpus_per_worker=2) as cluster:
        assert list(gpus_of_workers(cluster.spread(lab.load(model_folder))).values()) == [{"cuda:0", "cuda:1"}]


def test_too_many_workers_are_refused_with_a_way_out(model_folder):
    cause = "room for 2 workers.*keeps 1 for its own copy.*--device cpu"
    with pretend.gpus(3), lab.Cluster(workers=3) as cluster, pytest.raises(lab.InputError, match=cause):
        cluster.spread(lab.load(model_folder))


def test_a_gpu_that_ray_does_not_manage_costs_no_worker():
    assert [machine["GPU"] for machine in Reservation(ray, {"7"}).machines] == [3]


def test_a_gpu_that_another_job_holds_is_not_waited_for(monkeypatch, caplog):
    other_job = Reservation(ray, {"0"})
    monkeypatch.setattr("lab.hooks.backends.ray.reservation._MAX_SECONDS_PER_GPU", 3)
    assert [machine["GPU"] for machine in Reservation(ray, {"0"}).machines] == [2]
    assert "Another Ray job holds GPU 0" in caplog.text
    other_job.release()


def test_another_version_of_ray_is_a_clear_error():
    script = f"""
import ray
from lab.hooks.backends.ray.connection import connected
ray.__version__ = "2.0.1"
with connected("{ray.get_runtime_context().gcs_address}"):
    pass
"""
    loopback = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    done = subprocess.run([sys.executable, "-c", script], env=loopback, capture_output=True, text=True)
    error = done.stderr.splitlines()[-1]
    assert error.startswith("lab.errors.InputError: the Ray cluster at"), done.stderr
    assert f"Ray: {ray.__version__}" in error
    assert "Ray: 2.0.1" in error
