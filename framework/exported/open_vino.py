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
    """Runs the `content` of an ONNX file under OpenVINO, on the CPU."""

    def __init__(self, content: bytes, threads: int) -> None:
        core = import_openvino().Core()
        # Left to itself, it computes in bf16 or fp16 wherever the CPU has those.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        self._request = core.compile_model(core.read_model(content), "CPU", settings).create_infer_request()

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        outputs = self._request.infer(dict(inputs), share_inputs=True)
        return {name: value for port, value in outputs.items() for name in port.get_names()}
