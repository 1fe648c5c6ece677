"""Run a trained model on a file or a folder of images."""

import argparse

from framework.cli.arguments import add_masked_values, add_plugins, add_weights, path_of
from framework.errors import UserError
from framework.runtime import log

_MOST_ERRORS = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    add_masked_values(parser)
    parser.add_argument("--input", required=True, metavar="FILE_OR_FOLDER", help="an image, or a folder at any depth")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="for predictions.json and pictures/")
    add_plugins(parser, "the files that register the model, if it is not built in")
    parser.add_argument(
        "--threshold", type=float, default=0.5, help="the lowest score to draw, or to count as a label (default: 0.5)"
    )
    parser.add_argument("--no-pictures", action="store_true", help="leave out pictures/")
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: the run's TEST.IMS_PER_BATCH")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best present)")


def run(args: argparse.Namespace) -> int:
    source, output = path_of(args, "input"), path_of(args, "output")
    if not 0 <= args.threshold <= 1:
        raise UserError(f"--threshold is a score from 0 to 1, not {args.threshold:g}.")
    from framework.workbench.predict.files import (
        PICTURES,
        PREDICTIONS,
        find_images,
        predict_files,
        refuse_foreign_files,
    )
    from framework.workbench.predict.predictor import Predictor

    with log.to_console():
        images = find_images(source, output)
        refuse_foreign_files(images, output, not args.no_pictures)
        predictor = Predictor(args.weights, args.plugins, args.device, args.batch_size, args.overrides, args.threshold)
        try:
            errors = predict_files(predictor, images, output, not args.no_pictures)
        except OSError as error:
            raise UserError(f"--output: {error.filename or output} cannot be written: {error.strerror}.") from None
        pictures = "" if args.no_pictures else f", and their pictures in {output / PICTURES}"
        log.logger.info(
            f"The predictions for {len(images) - len(errors):,} images are in {output / PREDICTIONS}{pictures}"
        )
    if errors:
        raise UserError("\n".join([f"{len(errors):,} images were left out:", *map(str, errors[:_MOST_ERRORS])]))
    return 0
