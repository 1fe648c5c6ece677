"""Gradient clipping."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Clipping:
    """`kind` is `full_model` for the norm of all gradients, `norm` for each tensor's, `value` for each element."""

    kind: str
    limit: float
    norm_type: float

    def apply(self, model: nn.Module) -> None:
        if self.kind == "value":
            nn.utils.clip_grad_value_(model.parameters(), self.limit)
        elif self.kind == "full_model":
            nn.utils.clip_grad_norm_(model.parameters(), self.limit, self.norm_type)
        else:
            for weight in model.parameters():
                nn.utils.clip_grad_norm_(weight, self.limit, self.norm_type)
