"""Training through BatchNorm on a batch of one image."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from framework.distributed import comm
from framework.runtime.log import FROM_ANY_RANK, logger


class LoneImageGuard:
    """Makes a BatchNorm layer use its running statistics when it gets one value a channel, which has no variance."""

    def __init__(self) -> None:
        self._has_warned = False

    @contextmanager
    def around(self, model: nn.Module) -> Iterator[None]:
        from framework.distributed.sync_batchnorm import is_synchronised

        # A synchronised layer takes its statistics over all processes, so they all have to call it alike.
        layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, _BatchNorm) and not is_synchronised(layer) and layer.training
        ]
        handles = [layer.register_forward_pre_hook(self._choose_mode) for layer in layers]
        try:
            yield
        finally:
            for layer, handle in zip(layers, handles, strict=True):
                handle.remove()
                layer.training = True

    def _choose_mode(self, layer: nn.Module, inputs: tuple[Tensor, Any]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]
        if not layer.training and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Rank {comm.rank()} got a single image, which is too few for BatchNorm. "
                "On such steps the layers affected use their running statistics.",
                extra=FROM_ANY_RANK,
            )
