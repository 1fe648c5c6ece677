"""Write a trained model as an ONNX file, once onnxruntime has given PyTorch's results with it."""

import argparse
import tempfile
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from framework.cli.arguments import add_masked_values, add_plugins, add_runtime, add_weights, path_of
from framework.errors import UserError
from framework.io.files import atomic_write, has_mark, require_ours
from framework.runtime import log

_OWN_METADATA = rb"\n\tvisionrig\x12"  # that key, in protobuf
_LARGEST_BATCH = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    add_masked_values(parser)
    parser.add_argument("--output", required=True, metavar="FILE.onnx", help="replaced only if the export succeeds")
    add_plugins(parser, "the files that register the model, if it is not built in")
    parser.add_argument("--input", metavar="IMAGE", help="a real image to check with (default: generated ones)")
    parser.add_argument("--batch", type=int, metavar="N", help="fixed shapes: N images of one size, and padded outputs")
    parser.add_argument("--int8", action="store_true", help="quantise it, and score it before and after. Needs --data")
    parser.add_argument("--data", metavar="PATH", help="the dataset that --int8 calibrates and scores on")
    parser.add_argument("--max-loss", type=float, metavar="POINTS", help="the score that --int8 may lose (default: 1)")
    add_runtime(parser, "what --int8 scores and times the files under")


def run(args: argparse.Namespace) -> int:
    output, image = path_of(args, "output"), None if args.input is None else path_of(args, "input")
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UserError(f"--output is a file whose name ends in .onnx, such as model.onnx, and {output} is not.")
    if image and not image.is_file():
        raise UserError(f"--input is one image, and there is no file {image}.")
    _check_options(args)
    require_ours(output, lambda file: has_mark(file, _OWN_METADATA), "Move it away, or give another --output.")
    if missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
        raise UserError(f"Exporting needs more packages: pip install {' '.join(missing)}")
    with log.to_console():
        content = _export(args, image)
        try:
            with atomic_write(output) as partial:
                partial.write_bytes(content)
        except OSError as error:
            raise UserError(f"--output: {output} cannot be written: {error.strerror}.") from None
        log.logger.info(f"The model is in {output} ({len(content) / 1e6:,.1f} MB)")
    return 0


def _check_options(args: argparse.Namespace) -> None:
    if args.batch is not None and not 1 <= args.batch <= _LARGEST_BATCH:
        raise UserError(f"--batch is a number of images from 1 to {_LARGEST_BATCH}, not {args.batch}.")
    if args.int8 and args.data is None:
        raise UserError("--int8 needs --data FOLDER: it calibrates on training images, and scores on validation ones.")
    if not args.int8 and (idle := [name for name in ("data", "max_loss", "runtime") if vars(args)[name] is not None]):
        raise UserError(f"--{idle[0].replace('_', '-')} has an effect only with --int8.")
    if args.max_loss is not None and not args.max_loss >= 0:
        raise UserError(f"--max-loss is a number of points, from 0 up, not {args.max_loss:g}.")


def _export(args: argparse.Namespace, image: Path | None) -> bytes:
    from framework.registry import RUNTIMES
    from framework.workbench.export.int8 import to_int8
    from framework.workbench.export.onnx_export import export, with_one_size
    from framework.workbench.export.scoring import Scorer
    from framework.workbench.trained import load_trained

    if args.weights.lower().endswith(".onnx"):
        raise UserError(f"{args.weights} is exported already. Give --weights the file that it was exported from.")
    trained = load_trained(args.weights, args.plugins, "cpu", args.overrides, args.config)
    trained = with_one_size(trained, image) if args.batch else trained
    if not args.int8:
        return export(trained, image, args.batch)
    if args.runtime:
        RUNTIMES.entry(args.runtime)  # a wrong name is refused before the work, as is wrong data
    data, max_loss = path_of(args, "data"), 1.0 if args.max_loss is None else args.max_loss
    with tempfile.TemporaryDirectory() as folder, closing(Scorer(trained, data, Path(folder))) as scorer:
        return to_int8(export(trained, image, args.batch), trained, scorer, args.runtime, max_loss)
