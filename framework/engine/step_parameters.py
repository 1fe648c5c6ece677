"""Training and saving a step function's own parameters, such as a distillation adapter's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.distributed import comm
from framework.distributed.dtensor import is_dtensor, is_sharded
from framework.distributed.strategy import find_used_parameters
from framework.engine.held_tensors import Held, find_held, weights_of
from framework.errors import UserError, some_of
from framework.runtime.log import logger
from framework.solver.param_groups import learning_rates
from framework.solver.state import restore_optimizer

# From parameters by name, and the modules that have them, to an optimizer and its groups' factors on the learning rate.
OptimizerMaker = Callable[[dict[str, nn.Parameter], Sequence[nn.Module]], tuple[Optimizer, list[float]]]


@dataclass(frozen=True)
class _Cohort:
    """Holds the parameters that got their first gradient in the same step, and their optimizer."""

    weights: dict[str, nn.Parameter]
    optimizer: Optimizer
    lr_factors: list[float]


class StepParameters:
    """Trains the parameters that the step functions hold, from the step in which each first gets a gradient.

    So a teacher is in no optimizer, and a layer may be made as late as in a step. The parameters have optimizers apart
    from the model's, whose groups a scheduler and a checkpoint rely on. They are never sharded.

    Attributes:
        held: what the latest search of the step functions found.
        trained: the parameters that have had a gradient since this start, or that a restored optimizer has, by name.
    """

    def __init__(self, steps: Sequence[Any], model: nn.Module, optimizer: Optimizer, make: OptimizerMaker) -> None:
        self.held = Held()
        self.trained: dict[str, nn.Parameter] = {}
        self._steps, self._model, self._main, self._make = steps, model, optimizer, make
        self._cohorts: list[_Cohort] = []
        # What a checkpoint has for parameters that have not been found yet.
        self._waiting: dict[str, Any] = {"values": {}, "requires_grad": {}, "optimizers": []}
        self._was_never_trained = False

    @property
    def is_waiting(self) -> bool:
        """Tells whether the checkpoint has tensors that the step function has yet to make."""
        return bool(self._waiting["values"])

    @torch.no_grad()
    def find(self) -> None:
        """Searches the step functions anew, and gives what it finds any state that is waiting for it."""
        self.held = find_held(self._steps, self._model, self._main)
        found, values, flags = self.held.parameters, self._waiting["values"], self._waiting["requires_grad"]
        for name in flags.keys() & found.keys():
            found[name].requires_grad = flags.pop(name)
        for name, tensor in (found | self.held.buffers).items() if values else ():
            if name in values and not is_dtensor(tensor):
                if (shape := values[name].shape) != tensor.shape:
                    raise UserError(f"The run cannot resume: {name} was {tuple(shape)}, and is {tuple(tensor.shape)}.")
                tensor.copy_(values.pop(name))
        for saved in [each for each in self._waiting["optimizers"] if found.keys() >= set(each["names"])]:
            self._waiting["optimizers"] = [each for each in self._waiting["optimizers"] if each is not saved]
            restore_optimizer(self._add_cohort({name: found[name] for name in saved["names"]}), saved["state"])
        # A step may have replaced or dropped a layer.
        self._cohorts = [each for each in self._cohorts if all(found.get(n) is w for n, w in each.weights.items())]
        self.trained = {name: weight for name, weight in self.trained.items() if found.get(name) is weight}

    def stop_waiting(self) -> None:
        if self.is_waiting:
            logger.warning(f"The step function no longer has {some_of(self._waiting['values'])}, which the run saved.")
        self._waiting = {"values": {}, "requires_grad": {}, "optimizers": []}

    def zero_grad(self) -> None:
        for weight in self.held.parameters.values():
            weight.grad = None

    @torch.no_grad()
    def collect_gradients(self) -> None:
        """Averages the gradients over the ranks, and starts to train what has its first. It is collective."""
        self.find()
        candidates = {name: weight for name, weight in self.held.parameters.items() if weight.requires_grad}
        if not candidates:
            return
        anywhere = comm.all_reduce_max(*(weight.grad is not None for weight in candidates.values()))
        used = {name: weight for (name, weight), is_used in zip(candidates.items(), anywhere, strict=True) if is_used}
        if new := {name: weight for name, weight in used.items() if name not in self.trained}:
            self._start_training(new)
        taken = {name for cohort in self._cohorts for name in cohort.weights}
        if left := {name: weight for name, weight in used.items() if name not in taken}:
            given = set(weights_of(self._main))  # by a script or a hook
            if left := {name: weight for name, weight in left.items() if weight not in given}:
                self._add_cohort(left)
        if used and comm.world_size() > 1:
            _average_gradients(list(used.values()))

    def optimizers(self) -> list[Optimizer]:
        """Returns the optimizers that have a gradient to step by."""
        return [each.optimizer for each in self._cohorts if any(w.grad is not None for w in each.weights.values())]

    def follow_learning_rate(self) -> None:
        for cohort in self._cohorts:
            for group, factor in zip(cohort.optimizer.param_groups, cohort.lr_factors, strict=True):
                group["lr"] = learning_rates(self._main)["lr"] * factor

    def warn_of_unreached(self, loss: Tensor) -> None:
        """Warns of parameters that `loss` depends on and that nothing trains."""
        self.find()
        known = {*self._model.parameters(), *self.held.parameters.values(), *self.held.self_trained}
        others = find_used_parameters(loss) - known - set(weights_of(self._main))
        shapes = sorted(tuple(each.shape) for each in others if isinstance(each, nn.Parameter))
        if shapes and not is_sharded(self._model):  # FSDP's gathered weights are not the model's parameters either
            logger.warning(
                f"The loss depends on {len(shapes)} parameters that are neither the model's nor the step function's, "
                f"of the shapes {some_of(shapes)}. They are not trained. Make their layers attributes of the model or "
                "the step or, if they are a teacher's, call it under torch.no_grad()."
            )

    def state_dict(self) -> dict[str, Any]:
        self.find()
        found = {name: weight for name, weight in self.held.parameters.items() if not is_dtensor(weight)}
        values = {name: weight for name, weight in found.items() if weight.requires_grad or name in self.trained}
        optimizers = [{"names": list(each.weights), "state": each.optimizer.state_dict()} for each in self._cohorts]
        return {
            "values": self._waiting["values"] | values | self.held.buffers,
            "requires_grad": self._waiting["requires_grad"] | {name: w.requires_grad for name, w in found.items()},
            "optimizers": self._waiting["optimizers"] + optimizers,
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Keeps the state for the next `find`, since a hook may yet make the layers. Before format 7 there is none."""
        self._waiting, self._was_never_trained = state or self._waiting, state is None

    def _start_training(self, weights: dict[str, nn.Parameter]) -> None:
        if sharded := [name for name, weight in weights.items() if is_dtensor(weight)]:
            raise UserError(
                f"The step function's {some_of(sharded)} are sharded and get a gradient. To train them under fsdp, "
                "make them part of the model. If they are a teacher's, call it under torch.no_grad()."
            )
        comm.broadcast_tensors(weights.values())  # a layer that is made in a step has other values on each rank
        if self._was_never_trained:
            self._was_never_trained = False
            logger.info("This run was saved by an earlier Visionrig. The step function's own parameters now train too.")
        logger.info(f"Training the step function's own parameters: {some_of(weights)}.")
        self.trained |= weights

    def _add_cohort(self, weights: dict[str, nn.Parameter]) -> Optimizer:
        self._cohorts.append(_Cohort(weights, *self._make(weights, self.held.modules)))
        self.trained |= weights
        return self._cohorts[-1].optimizer


def _average_gradients(weights: list[nn.Parameter]) -> None:
    """Averages the gradients in one all-reduce. A rank that did not use a weight gives zeros."""
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense() for weight in weights]
    means = comm.all_reduce(torch.cat([gradient.flatten() for gradient in gradients]), "mean")
    for weight, mean in zip(weights, means.split([weight.numel() for weight in weights]), strict=True):
        weight.grad = torch.empty_like(weight).copy_(mean.view(weight.shape))
