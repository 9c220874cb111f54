"""Times ours and the peers on the same work, and checks that their outputs agree.

Exit status: 1 if outputs disagree, 2 if a contender failed. A missed target changes neither.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from experiments.benchmark import report
from experiments.benchmark.machine import take_survey, versions
from experiments.benchmark.measure import isolated, preload
from experiments.benchmark.results import exit_status, run_work
from experiments.benchmark.setups import CPU, GPU, TINY, with_hybrid_model
from experiments.benchmark.works import HYBRID, WORKS


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    setup = replace(TINY, device=device) if options.tiny else {"cpu": CPU, "cuda": GPU}[device]
    # Preloaded peers would count towards everybody's memory, which only a check can afford.
    preload(["nnsight.modeling.transformers", "transformer_lens.model_bridge"] if options.tiny else [])
    all_names = [*WORKS, HYBRID] if setup.hybrid_shape else list(WORKS)
    if HYBRID in (options.work or ()) and HYBRID not in all_names:
        _parser().error("the hybrid work has no model for a GPU; add --device cpu")
    survey = isolated(take_survey, setup)
    print(report.heading(setup, survey), flush=True)
    record = {"model": setup.model, "dtype": str(setup.dtype), "versions": versions()}
    record |= {name: getattr(survey, name) for name in ("hardware", "flops", "kernel", "bandwidth", "path")}
    results = []
    for name in dict.fromkeys(options.work or all_names):
        if name == HYBRID:
            hybrid_setup = with_hybrid_model(setup)
            hybrid_survey = isolated(take_survey, hybrid_setup)
            print("\n" + report.heading(hybrid_setup, hybrid_survey), flush=True)
            results.append(run_work(name, hybrid_setup, hybrid_survey, options.only_ours))
        else:
            results.append(run_work(name, setup, survey, options.only_ours))
        print(report.section(results[-1]), flush=True)
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps({**record, "works": list(map(asdict, results))}, indent=2) + "\n")
    return exit_status(results)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m experiments.benchmark", description=__doc__)
    parser.add_argument("--work", nargs="+", action="extend", choices=[*WORKS, HYBRID], help="default: all")
    parser.add_argument("--only-ours", action="store_true", help="leave the peers out")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--tiny", action="store_true", help="check on a tiny random model; the times mean nothing")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    return parser


if __name__ == "__main__":
    sys.exit(main())
