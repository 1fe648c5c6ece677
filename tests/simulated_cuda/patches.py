"""Installing the simulated device into torch, for the rest of the process."""

import ctypes
import functools
import threading
import warnings
from pathlib import Path

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tests.simulated_cuda import collectives, streams, triton_interpreter
from tests.simulated_cuda.records import record_sync, set_sync_debug_mode
from tests.simulated_cuda.tensor import CudaTensor, allocate

_kept_alive = []


@functools.cache
def install(count):
    _pretend_a_context()
    _install_tensors()
    _install_in_every_thread()
    _replace_cuda_functions(count)
    collectives.install()
    _kept_alive.append(interpreting := triton_interpreter.interpreting(large_blocks=True))
    interpreting.__enter__()


def _pretend_a_context():
    """Has `isBuilt` answer for `hasPrimaryContext` in CUDA's hooks. Autograd asks that, and it needs a driver.

    The virtual table is that of ATen/detail/AcceleratorHooksInterface.h. After two words of header it has two
    destructors, isBuilt, isAvailable and hasPrimaryContext.
    """
    header, is_built, has_primary_context = 2, 2, 4
    get_hooks = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.c_void_p
    pointer, offset = ctypes.c_void_p.from_address(get_hooks()), header * ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(pointer.value - offset, 1024))
    table[header + has_primary_context] = table[header + is_built]
    pointer.value = ctypes.addressof(table) + offset
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ uses it after Python has shut down


def _install_tensors():
    torch._C._ensureCUDADeviceGuardSet()
    _kept_alive.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # that these replace CUDA's kernels
        library.impl("empty.memory_format", allocate, "CUDA")
        library.impl("empty_strided", allocate, "CUDA")
    optimizer._foreach_supported_types.append(CudaTensor)
    _foreach_utils._foreach_supported_types.append(CudaTensor)

    # Or Module.to would assign to `.data`, and drop the values.
    is_compatible, empty = torch._has_compatible_shallow_copy_type, torch.empty
    torch._has_compatible_shallow_copy_type = lambda input, from_: (
        isinstance(input, CudaTensor) == isinstance(from_, CudaTensor) and is_compatible(input, from_)
    )
    torch.Tensor.pin_memory = lambda self: self.clone()
    torch.empty = lambda *arguments, pin_memory=False, **options: empty(*arguments, **options)
    torch.jit._builtins._register_builtin(torch.empty, "aten::empty")  # so that TorchScript still knows it


def _install_in_every_thread():
    def enter_thread():
        torch._C._set_only_lift_cpu_tensors(True)
        torch._C._set_multithreading_enabled(False)

    def bootstrap(thread, run=threading.Thread._bootstrap_inner):
        enter_thread()
        run(thread)

    enter_thread()
    threading.Thread._bootstrap_inner = bootstrap


def _replace_cuda_functions(count):
    def giving(value):
        return lambda *arguments, **options: value

    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": count,
        "get_device_capability": (9, 0),
        "get_device_name": "simulated GPU",
    }
    # The CPU's generator draws for both, so there is nothing to seed.
    idle = ("_lazy_init", "_sleep", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state")
    functions = {
        "current_device": streams.current_device,
        "set_device": streams.set_device,
        "device": streams.DeviceContext,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.on_stream,
        "current_stream": streams.current_stream,
        "synchronize": lambda device=None: record_sync("synchronize"),
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
    }
    vars(torch.cuda).update(
        {name: giving(value) for name, value in (answers | dict.fromkeys(idle)).items()} | functions
    )
    torch.accelerator.synchronize = torch.cuda.synchronize
    torch.accelerator.current_accelerator = giving(torch.device("cuda"))
    torch.accelerator.current_stream = streams.current_stream
    torch.backends.cudnn.version = giving(0)
