"""A hook that records every image of every stream, and a backbone that is quick to train."""

import json
import zlib
from pathlib import Path

from torch import nn

from framework import BACKBONES, HOOKS, Hook, ImageBatch


@BACKBONES.register("two_layers")
def two_layers():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh(), nn.Conv2d(8, 8, 3, 2))
    backbone.out_channels = 8
    return backbone


@HOOKS.register("records_batches", affects_training=False)
class RecordsBatches(Hook):
    def __init__(self, output_dir: Path):
        self.folder = output_dir

    def before_train_iter(self, runner):
        seen = {}
        for name, batch in {"main": runner.batch, **runner.batch.streams}.items():
            for number, view in enumerate(batch.images if type(batch.images) is tuple else [batch.images]):
                if isinstance(view, ImageBatch):
                    view = [image[:, :h, :w] for image, (h, w) in zip(*view, strict=True)]
                seen[f"{name} {number}"] = [zlib.crc32(image.cpu().numpy().tobytes()) for image in view[: batch.size]]
        (self.folder / f"seen_{runner.iter}_{runner.rank}").write_text(json.dumps(seen))
