"""The hook that saves a run and resumes it."""

from pathlib import Path

from framework.checkpoint.resume import FINAL_WEIGHTS, RunRecord
from framework.checkpoint.store import CheckpointStore
from framework.config.dump import dump_yaml
from framework.distributed import group
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.engine.state import restore_training_state, training_state
from framework.errors import UserError
from framework.files import write_text
from framework.registry import HOOKS
from framework.weights.weight_file import weight_file_content, write_weights


@HOOKS.register("checkpoint", _supplied=("checkpoint_period", "keep", "record"))
class Checkpoint(Hook):
    """Resumes from the newest checkpoint, saves one every period, and writes config.yaml and model_final.pth."""

    priority = "VERY_HIGH"

    def __init__(self, output_dir: Path, checkpoint_period: int, keep: int, record: RunRecord) -> None:
        self._folder, self._period, self._keep, self._record = output_dir, checkpoint_period, keep, record
        self._store = CheckpointStore(output_dir)

    def at_restore(self, runner: Runner) -> None:
        # Rank 0 wrote it, and the other hosts may not see its disk.
        checkpoint = group.from_main(self._store.load_newest)
        if checkpoint is None:
            return
        try:
            runner.model.load_state_dict(checkpoint["model"])
        except RuntimeError as error:
            raise UserError(f"The model's code no longer fits the run in {self._folder}. {error}") from None
        restore_training_state(runner, checkpoint["training"])

    def before_run(self, runner: Runner) -> None:
        if runner.finished:
            runner.logger.info(
                f"The run in {self._folder} is finished, at step {runner.steps_done} of {runner.max_iters}. "
                "A larger SOLVER.MAX_EPOCHS or SOLVER.MAX_ITER extends it."
            )
            return
        if runner.steps_done:
            runner.logger.info(f"Resuming at step {runner.steps_done} of {runner.max_iters}.")
        if runner.rank == 0:
            write_text(self._folder / "config.yaml", dump_yaml(self._record.config))

    def at_save(self, runner: Runner) -> None:
        if not runner.is_due(self._period):
            return
        runner.call("before_save")
        if runner.rank == 0:
            record = self._record
            training = training_state(runner) | {"first_world_size": record.first_world_size, "data": record.data}
            checkpoint = weight_file_content(runner.model, record.config, record.vocabulary) | {"training": training}
            self._store.save(checkpoint, self._keep)

    def after_run(self, runner: Runner) -> None:
        if runner.steps_done > runner.max_iters:
            return  # a shorter length than the run has passed: these weights are not that run's end
        runner.call("before_save")
        if runner.rank == 0:
            write_weights(self._folder / FINAL_WEIGHTS, runner.model, self._record.config, self._record.vocabulary)
            runner.logger.info(f"The final weights are in {self._folder / FINAL_WEIGHTS}")
