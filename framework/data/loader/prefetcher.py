"""The Prefetcher: batches on the device, ready before they are asked for."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from framework.data.images.normalize import PixelFormat
from framework.data.loader.loaders import EvaluationLoader, TrainingLoader
from framework.data.loader.packing import Packed, pack, unpack, unpack_targets
from framework.data.loader.read_ahead import ReadAhead
from framework.errors import UserError
from framework.structures import Batch, map_tensors
from framework.tasks.collate import count_images


class Prefetcher:
    """An iterator over `loader`'s batches of (images, targets), moved to `device` and normalised.

    A thread keeps one batch ahead. On CUDA it also pins that batch, and copies and prepares it on a side stream.
    Batches from any other iterable than `make_data_loader`'s are moved, and otherwise left as they are.
    Nothing starts before the first batch is asked for.
    """

    def __init__(self, loader: Iterable[Any], device: torch.device | str) -> None:
        self.loader = loader
        self.device = torch.device(device)
        self._batches: Iterator[tuple[Batch, Any]] | None = None
        stage = _CudaStage if self.device.type == "cuda" else _Stage
        self._stage = stage(self.device, getattr(loader, "pixel_format", None))

    def seek(self, step: int) -> None:
        """Makes the batch of `step` the next one."""
        self.stop()
        if hasattr(self.loader, "seek"):
            self.loader.seek(step)
        elif step:
            raise UserError(
                f"The run cannot resume at step {step}: its {type(self.loader).__name__} has no seek(step). "
                "Use make_data_loader, or another OUTPUT_DIR."
            )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._batches is None:
            # This forks the loader's workers, which is safe only before the thread starts.
            loader = self.loader
            source = loader.packed_batches() if isinstance(loader, TrainingLoader | EvaluationLoader) else iter(loader)
            staged = map(self._stage.start, source)
            self._batches = ReadAhead(staged) if self._may_use_thread() else staged
        try:
            return self._stage.finish(*next(self._batches))
        except StopIteration:
            self.stop()  # so that a loader of one epoch can be gone through again
            raise

    def stop(self) -> None:
        """Ends the thread, and drops the batch that it holds."""
        if isinstance(self._batches, ReadAhead):
            self._batches.close()
        self._batches = None

    def close(self) -> None:
        """Ends the thread and the loader's workers."""
        self.stop()
        if hasattr(self.loader, "close") and not isinstance(self.loader, Generator):
            self.loader.close()

    def _may_use_thread(self) -> bool:
        # Without workers, transforms draw on the same global generators as the model, and the two would race.
        return getattr(self.loader, "num_workers", None) != 0


class InlinePrefetcher(Prefetcher):
    """The same, with no thread: for an iterable that may share any state with the model."""

    def _may_use_thread(self) -> bool:
        return False


@dataclass
class _Stage:
    """A batch's way to the device. `start` runs ahead, and `finish` on the thread that will use the batch."""

    device: torch.device
    pixel_format: PixelFormat | None

    def start(self, batch: Any) -> tuple[Batch, Any]:
        return unpack_targets(_as_batch(batch)), None

    def finish(self, batch: Batch, ready: Any) -> Batch:
        # On a CPU, converting early would take the model's cores and hold a second float batch, to no gain.
        return batch.map_streams(self._prepare)

    def _prepare(self, batch: Batch) -> Batch:
        images, targets = batch
        images, targets = map_tensors(self._moved, images), map_tensors(self._moved, targets)
        return self._for_model(batch, images, targets, batch.draws and map_tensors(self._moved, batch.draws))

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device == self.device else tensor.to(self.device)

    def _for_model(self, batch: Batch, images: Any, targets: Any, draws: Sequence[Tensor]) -> Batch:
        images = self.pixel_format.apply(images, draws) if self.pixel_format else images
        prepared = batch.holding(images, targets)
        prepared.draws = ()
        return prepared


class _CudaStage(_Stage):
    def __init__(self, device: torch.device, pixel_format: PixelFormat | None) -> None:
        # The current device is per thread, so the index is fixed here.
        self._stream = torch.cuda.Stream(device)
        super().__init__(self._stream.device, pixel_format)

    def start(self, batch: Any) -> tuple[Batch, Any]:
        batch = _as_batch(batch)
        torch.cuda.set_device(self.device)
        with torch.cuda.stream(self._stream):
            return batch.map_streams(self._prepare), self._stream.record_event()

    def _prepare(self, batch: Batch) -> Batch:
        # A worker's buffer goes on as it is, so all the targets take one copy.
        packed = batch.targets if isinstance(batch.targets, Packed) else pack(batch.targets, _new_pinned)
        images, packed, draws = map_tensors(self._moved, (batch.images, packed, batch.draws))
        return self._for_model(batch, images, unpack(*packed), draws)

    def _moved(self, tensor: Tensor) -> Tensor:
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(self.device, non_blocking=True)

    def finish(self, batch: Batch, ready: Any) -> Batch:
        current = torch.cuda.current_stream(self.device)
        current.wait_event(ready)
        # Or the allocator could hand this memory to the next copy while the model still reads it.
        map_tensors(
            lambda tensor: tensor.record_stream(current), [[*each] for each in (batch, *batch.streams.values())]
        )
        return batch


def _new_pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def _as_batch(batch: Any) -> Batch:
    if isinstance(batch, Batch):
        return batch
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise UserError(f"A batch is a pair (images, targets), but the iterator gave a {type(batch).__name__}.")
    images, targets = batch
    return Batch(images, targets, count_images(images))
