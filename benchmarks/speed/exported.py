"""Scores and times a model's exported files, in float and in int8, under each runtime and against PyTorch in fp32."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.runs import write_record
from framework import ImageBatch, Task, cli
from framework.exported.model import ExportedModel
from framework.exported.onnx_file import parse_onnx
from framework.runtime import log
from framework.workbench.export.int8 import to_int8
from framework.workbench.export.onnx_export import export
from framework.workbench.export.scoring import Scorer
from framework.workbench.trained import Trained, load_trained

RUNTIMES = ("onnxruntime", "openvino")
FP32 = ["SOLVER.PRECISION", "fp32"]
ROUNDS, WARM_UP, CALLS = 3, 3, 9
FLOAT_DIFFERENCE, INT8_LOSS = 0.1, 1.0


@torch.no_grad()
def score(scorer: Scorer, task: Task, model: nn.Module) -> tuple[float, list[Any]]:
    """Returns the validation score, and the model's outputs for each of those images and for a blank one."""
    outputs: list[Any] = []
    with model.register_forward_hook(lambda module, inputs, output: outputs.extend(output)):
        result = scorer.on_validation(model)
        run(task, model, changed(scorer.example(), torch.zeros_like))
    return result, outputs


def run(task: Task, model: nn.Module, images: Any) -> Any:
    return model(images) if isinstance(model, ExportedModel) else task.forward(model, images)


def changed(images: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(images, Tensor):
        return change(images)
    tensors = change(images.tensors)
    return ImageBatch(tensors, [(tensors.shape[2], tensors.shape[3])])


def compare(trained: Trained, expected: list[Any], actual: list[Any]) -> dict[str, int]:
    """Counts the rows that agree, within the tolerances of `export`'s check, and those on either side that do not."""
    if trained.task.implements("pair_rows"):
        pairs = [trained.task.pair_rows(*each) for each in zip(expected, actual, strict=True)]
    else:
        close = [torch.allclose(*each, atol=1e-3) for each in zip(expected, actual, strict=True)]
        pairs = [(1, 0) if is_close else (0, 2) for is_close in close]
    same, unpaired = map(sum, zip(*pairs, strict=True))
    return {"same": same, "unpaired": unpaired, "images_with_none": pairs.count((0, 0))}


def take_turns(contenders: dict[str, Callable[[], float]]) -> dict[str, Any]:
    """Returns each contender's median seconds, and its speed against PyTorch's in each round."""
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
    return {
        name: {
            "seconds": round(statistics.median(each[name] for each in rounds), 5),
            "ratios": [round(each["pytorch"] / each[name], 2) for each in rounds],
        }
        for name in contenders
    }


@torch.no_grad()
def time_network(task: Task, model: nn.Module, images: Any) -> float:
    times = []
    for _ in range(WARM_UP + CALLS):
        started = time.perf_counter()
        run(task, model, images)
        times.append(time.perf_counter() - started)
    return statistics.median(times[WARM_UP:])


def time_predict(*arguments: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        if cli.main(["predict", "--no-pictures", "--output", folder, *map(str, arguments)]):
            raise RuntimeError("predict failed")
        return time.perf_counter() - started


def load_models(trained: Trained, files: dict[str, bytes]) -> dict[str, nn.Module]:
    """Returns PyTorch's model, and each file under each runtime. They are new, so no runtime has seen a shape yet."""
    models: dict[str, nn.Module] = {"pytorch": trained.model}
    for kind, content in files.items():
        file = parse_onnx(content, kind)
        models |= {f"{kind} {name}": ExportedModel(file, trained.cfg, trained.task, name) for name in RUNTIMES}
    return models


def measure(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    trained = load_trained(args.weights, (), "cpu", [*FP32, *args.overrides], args.config)
    with closing(Scorer(trained, args.data, folder)) as scorer:
        files = {"float": export(trained)}
        if not args.no_int8:
            files["int8"] = to_int8(files["float"], trained, scorer, "openvino", args.max_loss)
        scored = {name: score(scorer, trained.task, model) for name, model in load_models(trained, files).items()}
        images = scorer.example()
    models, file = load_models(trained, files), parse_onnx(files.get("int8", files["float"]), "the file")
    if args.size:
        images = changed(images, partial(functional.interpolate, size=args.size, mode="bilinear"))
    figures = {
        "data": args.data.name,
        "images": len(scored["pytorch"][1]) - 1,
        "metric": scorer.metric,
        "scores": {name: round(result, 3) for name, (result, _) in scored.items()},
        "rows": {name: compare(trained, scored["pytorch"][1], scored[f"float {name}"][1]) for name in RUNTIMES},
        "megabytes": {kind: round(len(content) / 1e6, 1) for kind, content in files.items()},
        "int8": file.metadata.get("int8"),
        "max_loss": args.max_loss,
        "size": list(getattr(images, "tensors", images).shape[2:]),
        "network": take_turns(
            {name: partial(time_network, trained.task, model, images) for name, model in models.items()}
        ),
    }
    if args.predict:
        (fastest := folder / "model.onnx").write_bytes(file.content)
        common = ["--input", args.predict, *(["--size", min(args.size)] if args.size else [])]
        contenders: dict[str, Callable[[], float]] = {
            "pytorch": partial(time_predict, *FP32, *args.overrides, "--weights", args.weights, *common),
            "openvino": partial(time_predict, "--weights", fastest, "--runtime", "openvino", *common),
        }
        figures["predict"] = {"files": len(list(args.predict.iterdir())), **take_turns(contenders)}
    return figures


def has_passed(figures: dict[str, Any]) -> bool:
    scores = figures["scores"]
    floats = all(abs(scores[f"float {name}"] - scores["pytorch"]) <= FLOAT_DIFFERENCE for name in RUNTIMES)
    return floats and all(scores["pytorch"] - each <= INT8_LOSS for each in scores.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", required=True, help="the model's row in the record, whose other rows stay")
    parser.add_argument("--weights", required=True)
    parser.add_argument("--config", help="a recipe, for weights that carry none")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--size", type=int, nargs=2, metavar=("H", "W"), help="to time at (default: the test size)")
    parser.add_argument("--predict", type=Path, metavar="FOLDER", help="also time `predict` on these images")
    parser.add_argument("--no-int8", action="store_true")
    parser.add_argument("--max-loss", type=float, default=INT8_LOSS, help="as for `export --int8`")
    parser.add_argument("--output", type=Path, default=Path("output/exported_benchmark.json"))
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, log.to_console():
        figures = measure(args, Path(folder))
    models = json.loads(args.output.read_bytes())["models"] if args.output.exists() else {}
    runtimes = {name: metadata.version(name) for name in RUNTIMES}
    write_record(args.output, {"runtimes": runtimes, "models": models | {args.name: figures}})
    return 0 if has_passed(figures) else 1
