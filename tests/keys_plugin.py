"""A plugin with config keys and a registry of its own."""

from collections.abc import Callable
from typing import Annotated

from torch import nn

from framework import HOOKS, MODELS, Hook, Key, Part, Registry, Supplied, declare_keys

GATES = Registry("gate", supplied=("width",))

declare_keys(
    {
        "MODEL.GATE": Part(GATES, "scale"),
        "MODEL.MORE_GATES": Part(GATES, []),
        "MODEL.SHIFT": Key(float, 0.0, minimum=0),
        "GATED.GREETING": Key(str, "hello", free=True),
        "GATED.LICENCE": Key(str, "", free=True, secret=True),
    }
)


@GATES.register("scale")
class Scale(nn.Module):
    def __init__(self, width: int, factor: float = 1.0):
        super().__init__()
        self.width, self.factor = width, factor

    def forward(self, images):
        return images * self.factor


@MODELS.register("gated_net")
class GatedNet(MODELS.get("toy_net")):
    def __init__(self, num_classes: int, make_gate, make_more_gates, shift: Annotated[float, Supplied("MODEL.SHIFT")]):
        super().__init__(num_classes)
        self.gates, self.shift = nn.Sequential(*(make(width=3) for make in (make_gate, *make_more_gates))), shift

    def forward(self, images, *targets):
        return super().forward(self.gates(images) + self.shift, *targets)


@HOOKS.register("greeter", affects_training=False)
class Greeter(Hook):
    def __init__(
        self,
        greeting: Annotated[str, Supplied("GATED.GREETING")],
        make_gate: Annotated[Callable, Supplied("MODEL.GATE")],
    ):
        self.text = f"{greeting} from a gate of {make_gate(width=7).width}"

    def before_run(self, runner):
        runner.logger.info(self.text)
