"""Score detections in COCO's results format against a COCO annotation file."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from framework.config.values import convert
from framework.errors import UserError
from framework.io.files import scalars_as_json
from framework.registry import FILE_SCORERS
from framework.runtime import log
from framework.runtime.garbage_collector import pause_gc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--annotations", required=True, metavar="FILE", help="the ground truth; no images are needed")
    parser.add_argument("--results", required=True, metavar="FILE", help="a list of boxes, masks or keypoints")
    parser.add_argument("--json", action="store_true", help="print the keys of results.json, and nothing else")
    parser.add_argument("--max-detections", type=int, metavar="N", help="an image (default: 100; 20 for keypoints)")
    parser.add_argument("--sigmas", type=float, nargs="+", default=[], metavar="S", help="each keypoint's tolerance")
    parser.add_argument("--crowd-as-instances", action="store_true", help="treat crowd regions as ordinary objects")


def run(args: argparse.Namespace) -> int:
    from framework.evaluation.summary import describe_results

    if args.max_detections is not None and not 1 <= args.max_detections <= 10**9:
        raise UserError(f"--max-detections must be from 1 to 1,000,000,000, not {args.max_detections}.")
    annotations, results = (convert(path, Path) for path in (args.annotations, args.results))
    with redirect_stdout(sys.stderr), log.to_console(), pause_gc():
        score_file = FILE_SCORERS.get("coco")
        scores = score_file(annotations, results, args.max_detections, args.sigmas, args.crowd_as_instances)
    if args.json:
        print(scalars_as_json(scores, indent=2), end="")
    else:
        with log.to_console():
            log.logger.info(describe_results(scores, with_classes=True))
    return 0
