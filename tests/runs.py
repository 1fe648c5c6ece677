"""Starting runs, and reading what they leave."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from framework import get_cfg, train
from tests import simulated_cuda
from tests.tiers import require_slow_marker
from tests.warm_start import visionrig

REPOSITORY = Path(__file__).resolve().parents[1]
TOY = REPOSITORY / "tests" / "toy.yaml"
STACKED = REPOSITORY / "tests" / "stacked.yaml"
BLOCKS = REPOSITORY / "tests" / "blocks.yaml"
TRAIN_NET = REPOSITORY / "tools" / "train_net.py"
NOISY = (
    *("MODEL.ARGS", "{batch_norm: true, dropout: 0.3}", "INPUT.TRAIN_TRANSFORMS", "toy_flip"),
    *("SOLVER.LR_SCHEDULER", "cosine", "SOLVER.OPTIMIZER", "adam", "SOLVER.CHECKPOINT_PERIOD", 2, "LOG_INTERVAL", 3),
)

_references = {}


def sabotage(how, step=3, **arguments):
    return "HOOKS", {"NAME": "sabotage", "ARGS": {"how": how, "step": step, **arguments}}


def config(base, *overrides):
    cfg = get_cfg()
    cfg.merge_from_file(base)
    cfg.merge_from_list(list(overrides))
    cfg.freeze()
    return cfg


def python(*arguments, env=None, timeout=300):
    """Runs Python in the current folder. `stdout` has both streams, in the order in which they were written."""
    require_slow_marker()
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )


def train_net(*arguments, status=0, fresh=False, **options):
    """With `fresh`, it is the script in a new interpreter."""
    # A process that is forked may be unable to use a real GPU.
    is_warm = not fresh and (simulated_cuda.is_active() or not torch.cuda.is_available())
    result = visionrig("train", *arguments, **options) if is_warm else python(TRAIN_NET, *arguments, **options)
    assert result.returncode == status, result.stdout
    return result.stdout


def train_on_hosts(*hosts, status=0):
    """Runs `train` side by side, once for each pair of arguments and variables. Returns what each printed."""
    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(lambda host: train_net(*host[0], env=host[1], status=status), hosts))


def torchrun(num_procs, *arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", num_procs, "--local-addr", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    return python(*launcher, *rendezvous, TRAIN_NET, *arguments)


def metrics(folder="output/toy"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def losses(folder="output/toy"):
    return {line["iter"]: line["total_loss"] for line in metrics(folder) if "total_loss" in line}


def results(folder="output/toy"):
    return json.loads(Path(folder, "results.json").read_text())


def standard_results(folder="output/toy"):
    """The results without a detector's operating point, which `score` and earlier versions do not give."""
    point = [f"bbox/{name}" for name in ("threshold", "F1", "precision", "recall")]
    return {name: value for name, value in results(folder).items() if name not in point}


def final_weights(folder="output/toy"):
    return torch.load(Path(folder, "model_final.pth"), weights_only=True)["model"]


def train_reference(cfg):
    """As `train`, for a run that depends on its config alone. Tests with the same config share one run."""
    key = repr(cfg.to_dict() | {"OUTPUT_DIR": ""})
    if key not in _references:
        train(cfg)
        _references[key] = tempfile.TemporaryDirectory()
        shutil.copytree(cfg.OUTPUT_DIR, _references[key].name, dirs_exist_ok=True)
    else:
        shutil.copytree(_references[key].name, cfg.OUTPUT_DIR)


def assert_equals_one_process(cfg):
    train_reference(cfg)
    torch.testing.assert_close(final_weights(), final_weights(cfg.OUTPUT_DIR), atol=1e-5, rtol=0)
    assert losses() == pytest.approx(losses(cfg.OUTPUT_DIR), abs=1e-5)
    assert results() == pytest.approx(results(cfg.OUTPUT_DIR), abs=1e-5)
