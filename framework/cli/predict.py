"""Run a trained model on an image, a video, or a folder of them."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from framework.cli.arguments import add_masked_values, add_plugins, add_runtime, add_weights, path_of
from framework.errors import UserError
from framework.runtime import log

if TYPE_CHECKING:
    from framework.workbench.predict.inputs import Inputs
    from framework.workbench.predict.predictor import Predictor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    add_masked_values(parser)
    parser.add_argument("--input", required=True, metavar="PATH", help="an image, a video, or a folder of them")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="for predictions.json and pictures/")
    add_plugins(parser, "the files that register the model, if it is not built in")
    parser.add_argument(
        "--threshold",
        type=float,
        help="the lowest score to draw, or to count as a label (default: the run's of best F1, or else 0.5)",
    )
    parser.add_argument("--tile", type=int, metavar="PIXELS", help="cover a large image with tiles of this side")
    parser.add_argument(
        "--size", type=int, metavar="PIXELS", help="the short side that the model sees (default: its run's)"
    )
    parser.add_argument(
        "--format", choices=("coco", "yolo", "label-studio"), help="also write the boxes as a dataset, to correct them"
    )
    parser.add_argument("--no-pictures", action="store_true", help="leave out pictures/")
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: the run's TEST.IMS_PER_BATCH")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best present)")
    add_runtime(parser)


def run(args: argparse.Namespace) -> int:
    source, output = path_of(args, "input"), path_of(args, "output")
    if args.threshold is not None and not 0 <= args.threshold <= 1:
        raise UserError(f"--threshold is a score from 0 to 1, not {args.threshold:g}.")
    from framework.workbench.predict.dataset import refuse_changed_files
    from framework.workbench.predict.files import lock_output, refuse_foreign_files
    from framework.workbench.predict.inputs import find_inputs
    from framework.workbench.predict.predictor import Predictor

    with log.to_console(), lock_output(output):
        inputs = find_inputs(source, output, bool(args.format))
        refuse_foreign_files(inputs, output, not args.no_pictures)
        if args.format:
            refuse_changed_files(args.format, source, inputs.files, output)
        options = {
            name: getattr(args, name) for name in ("batch_size", "overrides", "threshold", "config", "size", "tile")
        }
        predictor = Predictor(args.weights, args.plugins, args.device, runtime=args.runtime, **options)
        if args.threshold is None and {"precision", "recall"} <= (point := predictor.operating_point).keys():
            log.logger.info(
                f"The threshold is {predictor.threshold:.3g}. It had the best F1 in evaluation, with a precision of "
                f"{point['precision']:.1f}% and a recall of {point['recall']:.1f}%. --threshold sets another."
            )
        try:
            _predict(args, predictor, source, inputs, output)
        except OSError as error:
            raise UserError(f"--output: {error.filename or output} cannot be written: {error.strerror}.") from None
    return 0


def _predict(args: argparse.Namespace, predictor: "Predictor", source: Path, inputs: "Inputs", output: Path) -> None:
    """Writes all that can be written, and then raises the error of what could not."""
    from framework.annotations.prediction_ledger import PREDICTIONS
    from framework.workbench.predict.dataset import earlier_files, write_dataset
    from framework.workbench.predict.files import predict_files
    from framework.workbench.predict.inputs import PICTURES

    draws = not args.no_pictures
    writing = args.format and write_dataset(
        args.format, source, inputs.files, output, predictor._task, predictor.threshold
    )
    with writing or nullcontext() as dataset:
        outcome = predict_files(predictor, inputs, output, draws, dataset)
        drawn = f", and their pictures in {output / PICTURES}" if draws else ""
        log.logger.info(f"The predictions for {outcome.describe_counts()} are in {output / PREDICTIONS}{drawn}")
        if outcome.interruption and outcome.describe_errors():
            log.logger.warning(outcome.describe_errors())
        if outcome.interruption and dataset and any((output / name).exists() for name in earlier_files(output)):
            log.logger.info(f"The earlier dataset in {output} stays as it is.")
            raise outcome.interruption
    if outcome.interruption or outcome.describe_errors():
        raise outcome.interruption or UserError(outcome.describe_errors())
