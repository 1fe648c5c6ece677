"""The `ExportedModel`, which stands in for the PyTorch model that an ONNX file was exported from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.config.node import Config, stored_cfg
from framework.config.values import plain
from framework.errors import UserError, some_of
from framework.exported.onnx_file import COUNT, INPUT, OnnxFile
from framework.registry import RUNTIMES
from framework.structures import ImageBatch
from framework.tasks.task import Task

Outputs = dict[str, Tensor]

DEFAULT_RUNTIME = "onnxruntime"

_IN_GRAPH = ("MODEL.", "TEST.DETECTIONS_PER_IMAGE")
_NOT_IN_GRAPH = ("MODEL.WEIGHTS", "MODEL.DEVICE")


class ExportedModel(nn.Module):
    """Takes a batch's normalised images, and returns what the task's `forward` gave for the original model.

    Attributes:
        includes_forward: the graph has the task's `forward` in it, so evaluation calls the model directly.
        exported_cfg: the config of the run.
    """

    includes_forward = True

    def __init__(self, file: OnnxFile, cfg: Config, task: Task, runtime: str | None = None) -> None:
        super().__init__()
        if task.implements("export_outputs"):
            task.require("import_outputs", "running an exported file")
        self.file, self.exported_cfg, self._task, self._name = file, cfg, task, runtime or DEFAULT_RUNTIME
        self._mean, self._std = np.array([cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD], np.float32)[..., None, None]
        make_runtime = RUNTIMES.get(self._name)
        try:
            self._runtime = make_runtime(content=file.content, threads=torch.get_num_threads())
        except UserError:
            raise
        except Exception as error:  # a runtime's errors have no narrower base
            raise UserError(f"{self._name} cannot load {file.weights.source}: {error}") from None
        self.eval()

    def forward(self, images: Tensor | ImageBatch) -> Any:
        if not isinstance(images, Tensor | ImageBatch):
            raise UserError("INPUT.TEST_TRANSFORMS give several views of an image, but an exported graph takes one.")
        device = (images if isinstance(images, Tensor) else images.tensors).device
        results = [
            {name: value.to(device) for name, value in self._run(pixels).items()} for pixels in self.inputs(images)
        ]
        if self._task.export_rows == "batch":
            return self._import({name: torch.cat([each[name] for each in results]) for name in self.file.outputs})
        if self.file.metadata.get("batch"):
            results = [of_image for each in results for of_image in without_padding(each)]
        return [self._import(each) for each in results]

    def inputs(self, images: Tensor | ImageBatch) -> Iterator[Tensor]:
        """Yields the graph's inputs for a batch: as many images as it takes at once, with the normalising undone."""
        batch = (images if isinstance(images, Tensor) else images.tensors).cpu()
        sizes = [(batch.shape[2], batch.shape[3])] * len(batch) if isinstance(images, Tensor) else images.sizes
        step = self.file.shape[0] or (len(batch) if len(set(sizes)) == 1 else 1)
        for start in range(0, len(batch), step):
            for size in sizes[start : start + step]:
                self._require_size(size)
            # In NumPy, for the reason that `sparing_cores` gives.
            pixels = np.array(batch[start : start + step, :, : size[0], : size[1]].numpy(), np.float32, order="C")
            if self.file.metadata["normalises"]:
                pixels *= self._std
                pixels += self._mean
            yield torch.from_numpy(pixels)

    def _require_size(self, size: tuple[int, int]) -> None:
        height, width = self.file.shape[2:]
        if height and tuple(size) != (height, width):
            raise UserError(
                f"{self.file.weights.source} takes images of {width}x{height} pixels only, and this one has "
                f"{size[1]}x{size[0]} after INPUT.TEST_TRANSFORMS. Leave the size as it was exported, or export again."
            )

    def _run(self, pixels: Tensor) -> Outputs:
        """Runs the graph. One of a fixed batch size gets its batch filled, and those further results are dropped."""
        count = len(pixels)
        try:
            values = self._runtime({INPUT: fill_batch(pixels, self.file.shape[0] or count).numpy()})
        except UserError:
            raise
        except Exception as error:
            height, width = pixels.shape[2:]
            raise UserError(f"{self._name} fails on an image of {width}x{height} pixels: {error}") from None
        kept = count if self.file.metadata.get("batch") else None
        # A copy, since a runtime may use its buffers again.
        return {name: torch.tensor(values[name][:kept] if kept else values[name]) for name in self.file.outputs}

    def _import(self, outputs: Outputs) -> Any:
        if self._task.implements("import_outputs"):
            return self._task.import_outputs(outputs)
        if list(outputs) == [f"output_{number}" for number in range(len(outputs))]:
            return tuple(outputs.values())
        return outputs["output"] if list(outputs) == ["output"] else outputs


@contextmanager
def sparing_cores(model: nn.Module) -> Iterator[None]:
    """Holds PyTorch to one thread if the model is exported. Its idle threads spin, on cores that the runtime needs."""
    if not isinstance(model, ExportedModel):
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def fill_batch(images: Tensor, count: int) -> Tensor:
    """Returns `count` images, by repeating the last one."""
    return images if len(images) == count else torch.cat([images, images[-1:].expand(count - len(images), -1, -1, -1)])


def without_padding(outputs: Outputs) -> list[Outputs]:
    """Returns each image's real rows, from (N, D, ...) outputs and their (N,) `count`."""
    return [
        {name: values[image, :count] for name, values in outputs.items() if name != COUNT}
        for image, count in enumerate(outputs[COUNT].tolist())
    ]


def refuse_changes_to_graph(cfg: Config, file: OnnxFile) -> None:
    """Refuses the keys that the user has set to another value than the one that is part of the graph."""
    stored = stored_cfg(file.weights.config or {}).to_dict()
    changed = [key for name in ("MODEL", "TEST") for key in _changed_keys(cfg[name], stored.get(name, {}))]
    if fixed := [key for key in changed if key.startswith(_IN_GRAPH) and key not in _NOT_IN_GRAPH]:
        raise UserError(
            f"{some_of(fixed)} cannot change in {file.weights.source}, whose graph is fixed. Give that to `export`."
        )


def _changed_keys(section: Config, stored: dict[str, Any]) -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, Config):
            yield from _changed_keys(value, stored.get(name) or {})
        elif section.is_typed(name) and plain(value) != stored.get(name):
            yield section.key_of(name)
