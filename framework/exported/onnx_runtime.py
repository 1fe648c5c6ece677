"""The runtime `onnxruntime`."""

import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from framework.errors import UserError
from framework.registry import RUNTIMES


def import_onnxruntime() -> Any:
    """Imports onnxruntime with its telemetry off, which it decides as it starts."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return import_module("onnxruntime")
    except ImportError:
        raise UserError("The runtime 'onnxruntime' needs a package: pip install onnxruntime") from None


@RUNTIMES.register("onnxruntime")
class OnnxRuntime:
    """Runs the `content` of an ONNX file under onnxruntime, on the CPU."""

    def __init__(self, content: bytes, threads: int) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # it would print each error that it raises
        # Between two calls, the cores prepare the next images.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self._names = [each.name for each in self._session.get_outputs()]

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        return dict(zip(self._names, self._session.run(self._names, dict(inputs)), strict=True))
