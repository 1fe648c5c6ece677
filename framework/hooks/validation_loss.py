"""The hook that measures the training losses on the test sets."""

from typing import Annotated

from framework import HOOKS, Hook, Runner, Supplied, UserError, Validator


@HOOKS.register("validation_loss", affects_training=False)
class ValidationLoss(Hook):
    """Adds the model's own losses on DATASETS.TEST to each evaluation's results, as `total_loss` and `losses/NAME`."""

    def __init__(self, validator: Annotated[Validator | None, Supplied()] = None) -> None:
        if validator is None:
            raise UserError("HOOKS: validation_loss has no data, since DATASETS.TEST is empty.")
        self._validator = validator
        validator.add_results(self._measure, {f"{prefix}total_loss": "min" for prefix in validator.prefixes})

    def before_run(self, runner: Runner) -> None:
        if not runner.finished:
            self._validator.start(for_losses=True)

    def close(self) -> None:
        self._validator.close()

    def _measure(self, runner: Runner) -> dict[str, float]:
        results = {}
        for prefix, means in self._validator.mean_losses(runner).items():
            results[f"{prefix}total_loss"] = sum(means.values())
            if len(means) > 1:
                results |= {f"{prefix}losses/{name}": value for name, value in means.items()}
        return results
