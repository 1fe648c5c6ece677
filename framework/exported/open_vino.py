"""The runtime `openvino`."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from framework.errors import UserError
from framework.registry import RUNTIMES

_TELEMETRY = "openvino_telemetry"


def import_openvino() -> Any:
    """Imports OpenVINO with its telemetry off, and leaves the user's consent file alone.

    The import itself reports to Intel, through a package of its own. Without that package, OpenVINO uses a stub.
    """
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _TELEMETRY}
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    except ImportError:
        raise UserError("The runtime 'openvino' needs a package: pip install openvino") from None
    finally:
        del sys.modules[_TELEMETRY]
        sys.modules.update(hidden)


@RUNTIMES.register("openvino")
class OpenVino:
    """Runs the `content` of an ONNX file under OpenVINO, on the CPU.

    A graph is faster when it is compiled for fixed shapes, and the images of a video or of one camera all have the
    same. So it is compiled for the first input's shape and, only if another follows, again for any shape.
    """

    def __init__(self, content: bytes, threads: int) -> None:
        self._core, self._threads = import_openvino().Core(), threads
        self._model = self._core.read_model(content)
        self._first_shapes: dict[str, list[int]] | None = None
        self._for_first = self._for_any = None

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        request = self._request_for({name: list(value.shape) for name, value in inputs.items()})
        outputs = request.infer(dict(inputs), share_inputs=True)
        return {name: value for port, value in outputs.items() for name in port.get_names()}

    def _request_for(self, shapes: dict[str, list[int]]) -> Any:
        if self._first_shapes is None:
            fixed = self._model.clone()
            fixed.reshape(shapes)
            self._first_shapes, self._for_first = shapes, self._compile(fixed)
        if shapes == self._first_shapes:
            return self._for_first
        if self._for_any is None:
            self._for_any = self._compile(self._model)
        return self._for_any

    def _compile(self, model: Any) -> Any:
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # or it computes in bf16 or fp16 wherever the CPU has those
            "INFERENCE_NUM_THREADS": self._threads,
            "ENABLE_CPU_PINNING": False,
        }
        return self._core.compile_model(model, "CPU", settings).create_infer_request()
