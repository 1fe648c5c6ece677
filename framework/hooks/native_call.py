"""The hook that calls into a shared library."""

import ctypes
import os

from framework import HOOKS, Hook, UserError, suggest

_EVENTS = [name for name in vars(Hook) if name.startswith(("before_", "after_"))]


@HOOKS.register("native_call", affects_training=False)
class NativeCall(Hook):
    """Calls the C function `void symbol(void)` at each `event`, on every process.

    `library` is a path, or a name for the system's loader to find.
    """

    def __init__(self, library: str, symbol: str = "minibatch_begin_hook", event: str = "before_train_iter") -> None:
        if event not in _EVENTS:
            raise UserError(f"native_call: there is no event {event!r}. {suggest(event, _EVENTS)}")
        if not library:  # the loader would open Python itself
            raise UserError("native_call: `library` is empty. Is a shell variable unset?")
        path = os.path.expanduser(library)
        try:
            loaded = ctypes.CDLL(os.path.abspath(path) if os.path.isfile(path) else path)
        except OSError as error:
            raise UserError(f"native_call: the library {library} cannot be loaded: {error}") from None
        try:
            function = loaded[symbol]
        except AttributeError:
            raise UserError(
                f'native_call: {library} has no function {symbol!r}. In C++, declare it extern "C".'
            ) from None
        function.restype = None
        setattr(self, event, lambda runner: function())
