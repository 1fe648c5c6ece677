"""The batch that travels from the loader to the model, and functions over nested tensors."""

import copy
from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, UnionType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from framework.errors import UserError

Place = tuple[Any, ...]  # the keys and positions that lead to a value in nested dicts and lists


class ImageBatch(NamedTuple):
    """Images of several sizes, padded at the right and the bottom to one size.

    Attributes:
        tensors: (N, C, H, W). A model gets it normalised, with zeros as padding.
        sizes: each image's (height, width) without its padding.
    """

    tensors: Tensor
    sizes: list[tuple[int, int]]


class Spatial(ABC):
    """A part of a target that is no tensor, and that the built-in geometric transforms move along with the image.

    Attributes:
        size: the (height, width) of the image that it lies on.
    """

    size: tuple[int, int]

    @abstractmethod
    def resize(self, height: int, width: int) -> Self:
        """Returns it for the image resized to that size."""

    @abstractmethod
    def flip(self) -> Self:
        """Returns it for the image mirrored left to right."""

    @abstractmethod
    def crop(self, top: int, left: int, height: int, width: int) -> Self:
        """Returns it for a rectangle of the image. A rectangle that reaches beyond the image pads it."""

    @abstractmethod
    def to_tensor(self) -> Tensor:
        """Returns it as a tensor, for code that looks at a dataset's samples."""


class Streams(UserDict[str, "Batch"]):
    """A step's batches of DATASETS.STREAMS, by name. `read` collects the names of those that are asked for."""

    def __init__(self, batches: Mapping[str, "Batch"] | None = None, read: set[str] | None = None) -> None:
        self.data, self.read = dict(batches or {}), set() if read is None else read

    def __getitem__(self, name: str) -> "Batch":
        if name not in self.data:
            raise UserError(f"The step reads the stream {name!r}, but DATASETS.STREAMS has {list(self) or 'none'}.")
        self.read.add(name)
        return self.data[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.data else default


class Batch(tuple[Any, Any]):
    """`(images, targets)`: one rank's part of a global batch.

    Attributes:
        size: the number of images. It is 0 for a dummy batch, which holds one image that counts for nothing.
        weight: the factor on this rank's loss that makes the mean over ranks a mean over images.
        longest: the most images that any rank has in this step, or 0 if that is not known.
        damaged: the files in whose place it holds other images.
        streams: the same step's batches of DATASETS.STREAMS, by name.
        draws: until it is on the device, the random numbers of each of INPUT.BATCH_TRANSFORMS.
    """

    size: int
    weight: float
    longest: int = 0
    damaged: Sequence[str] = ()
    streams: Mapping[str, "Batch"] = MappingProxyType(Streams())
    draws: Sequence[Tensor] = ()

    def __new__(cls, images: Any, targets: Any, size: int, weight: float = 1.0) -> Self:
        batch = super().__new__(cls, (images, targets))
        batch.size, batch.weight = size, weight
        return batch

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (*self, self.size, self.weight)

    def holding(self, images: Any, targets: Any) -> Self:
        """Returns a batch with these images and targets, and this one's attributes."""
        batch = type(self)(images, targets, self.size, self.weight)
        vars(batch).update(vars(self))
        return batch

    def map_streams(self, function: Callable[["Batch"], "Batch"]) -> "Batch":
        """Returns `function` of this batch, whose streams are `function` of each of this one's."""
        batch = function(self)
        if self.streams:
            own = self.streams if isinstance(self.streams, Streams) else Streams(self.streams)
            batch.streams = Streams({name: function(stream) for name, stream in own.data.items()}, own.read)
        return batch

    @property
    def images(self) -> Any:
        return self[0]

    @property
    def targets(self) -> Any:
        return self[1]


def round_up(side: int, multiple: int) -> int:
    return side + -side % multiple


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Returns `value` with `function` applied to each tensor in its dicts, lists and tuples."""
    return map_leaves(Tensor, function, value)


def map_leaves(kind: type | UnionType, function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_leaves(kind, function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(kind, function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def find_leaves(kind: type | UnionType, value: Any) -> list[Any]:
    """Returns the values of a type that are in nested dicts, lists and tuples."""
    found: list[Any] = []
    map_leaves(kind, found.append, value)
    return found


def map_placed_tensors(function: Callable[[Place, Tensor], Any], value: Any, place: Place = ()) -> Any:
    """Works as `map_tensors` does, for saved state: `function` also gets the place, and a mapping keeps its class."""
    if isinstance(value, Tensor):
        return function(place, value)
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_placed_tensors(function, item, (*place, key))
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_placed_tensors(function, item, (*place, key)) for key, item in enumerate(value))
    return value


def host_copy(state: Any) -> Any:
    """Returns a deep copy with its tensors on the CPU."""
    tensors = find_leaves(Tensor, state)
    # Copies from a GPU go into pinned memory, all queued at once.
    copies = {id(each): each.detach().to("cpu", non_blocking=each.is_cuda, copy=True) for each in tensors}
    for device in {each.device for each in tensors if each.is_cuda}:
        torch.cuda.synchronize(device)
    return copy.deepcopy(state, copies)


def to_cpu(tensor: Tensor) -> Tensor:
    """Returns a tensor on the CPU, where half precision becomes fp32."""
    return tensor.to("cpu", torch.float32) if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.cpu()
