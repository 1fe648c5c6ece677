"""Times the merging of an image's tiles, and of ten times as many, with and without detections."""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runs import write_record
from framework.detection.predict.tiles import merge_detections
from framework.tasks.commands import Tile
from framework.workbench.predict.tiles import plan_tiles

SIDE, SPACING, OBJECT = 64, 90, 20  # in pixels: a tile's side, from one object to the next, and an object's side
MOST_RATIO = 12


def with_detections(tile: Tile) -> Tile:
    """Adds what the tile sees of a lattice of squares. A tile that shrinks them over 4 times gives one false box."""
    left, top, right, bottom = tile.window
    scale = tile.size[1] / (right - left)
    if scale < 1 / 4:
        return tile._replace(records=[{"label": "square", "score": 0.1, "box": [10, 10, 40, 40]}])
    columns, rows = (range(start - start % SPACING, end, SPACING) for start, end in ((left, right), (top, bottom)))
    corners = [np.array([x, y, x + OBJECT, y + OBJECT]) - [left, top, left, top] for x in columns for y in rows]
    boxes = [(scale * each).clip(0, SIDE) for each in corners]
    return tile._replace(
        records=[{"label": "square", "score": 0.9, "box": box.tolist()} for box in boxes if all(box[2:] > box[:2])]
    )


def seconds_to_merge(tiles: list[Tile], length: int, repeats: int) -> float:
    started = time.process_time()
    for _ in range(repeats):
        merge_detections(tiles, (length, length))
    return (time.process_time() - started) / repeats


def measure(length: int, has_objects: bool, rounds: int) -> dict[str, Any]:
    """Times square images whose sides are `length`, and about √10 times that."""
    lengths = length, round(length * math.sqrt(10))
    few, many = (plan_tiles((each, each), SIDE) for each in lengths)
    if has_objects:
        few, many = list(map(with_detections, few)), list(map(with_detections, many))
    repeats = 3 if has_objects else 10  # so that the garbage collector's rare full passes count in both timings
    times = [
        (seconds_to_merge(few, lengths[0], 10 * repeats), seconds_to_merge(many, lengths[1], repeats))
        for _ in range(rounds)
    ]
    ratios = [round(long / short * 10 * len(few) / len(many), 1) for short, long in times]
    return {
        "tiles": [len(few), len(many)],
        "detections": [sum(len(tile.records) for tile in tiles) for tiles in (few, many)],
        "seconds": [round(statistics.median(each), 4) for each in zip(*times, strict=True)],
        "ratios_for_ten_times_the_tiles": ratios,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1280, help="the side of the smaller image")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/tile_merging.json"))
    args = parser.parse_args()

    cases = {name: measure(args.length, name == "objects", args.rounds) for name in ("empty", "objects")}
    write_record(args.output, cases)
    return int(any(statistics.median(each["ratios_for_ten_times_the_tiles"]) > MOST_RATIO for each in cases.values()))
