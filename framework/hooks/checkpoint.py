"""The hook that saves a run and resumes it."""

import filecmp
import math
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from framework.checkpoint.checkpointer import Checkpointer
from framework.checkpoint.config_diff import refuse_changed_plugins
from framework.checkpoint.folder import write_config
from framework.checkpoint.lock import lock_run_folders
from framework.checkpoint.migration import describe_fixes
from framework.checkpoint.newest import has_final_weights
from framework.checkpoint.plugin_source import changed_files, keep_copy, read_plugins
from framework.checkpoint.record import FINAL_WEIGHTS, KEPT_WEIGHTS, RunRecord
from framework.config.derived import run_length
from framework.config.node import stored_cfg
from framework.distributed import comm
from framework.distributed.dtensor import is_sharded
from framework.engine.hook import Hook
from framework.engine.runner import Runner
from framework.engine.state import from_rank_0, restore_freezing, restore_training_state, training_state
from framework.errors import UserError, some_of
from framework.io.files import atomic_write
from framework.registry import HOOKS
from framework.runtime.memory import return_free_memory
from framework.structures import host_copy
from framework.weights.checksum import add_checksum, is_intact
from framework.weights.torch_file import load_plain, save_plain
from framework.weights.weight_file import weight_file_content, write_weights


@HOOKS.register("checkpoint", _supplied=("record",))
class Checkpoint(Hook):
    """Resumes from the newest good checkpoint, saves new ones, and writes config.yaml and model_final.pth."""

    priority = "VERY_HIGH"

    def __init__(self, output_dir: Path, record: RunRecord) -> None:
        self._folder, self._record, self._cfg = output_dir, record, stored_cfg(record.config)
        self._period, self._seconds = self._cfg.SOLVER.CHECKPOINT_PERIOD, 60 * self._cfg.CHECKPOINT.MINUTES
        self._keeper = Checkpointer(record)
        self._saved_step, self._saved_at = 0, 0.0
        self._before_evaluation: dict[str, Any] | None = None
        self._has_copied = self._is_stop_pending = self._has_final = False
        self._saved_plugins: dict[str, str] = {}
        self._last_rate: float | None = None
        self._freezing: list[set[str]] = []
        self._fixes: list[str] = []
        self._lock = ExitStack()

    def at_restore(self, runner: Runner) -> None:
        self._lock.enter_context(lock_run_folders(self._cfg))
        # Rank 0 wrote it, and the other hosts may not see its disk.
        checkpoint = from_rank_0(runner, self._keeper.store.load_newest)
        if checkpoint is None:
            return
        try:
            runner.model.load_state_dict(checkpoint["model"])
        except RuntimeError as error:
            raise UserError(f"The model's code no longer fits the run in {self._folder}. {error}") from None
        state = checkpoint["training"]
        restore_training_state(runner, state)
        self._is_stop_pending, self._saved_plugins = state["stop_pending"], state["plugins"]
        self._has_final = comm.run_on_rank0(lambda: has_final_weights(self._folder, checkpoint))
        if run_length(stored_cfg(checkpoint["config"]), runner.iters_per_epoch) != runner.max_iters:
            self._last_rate = float(runner.optimizer.param_groups[0]["lr"])
        self._fixes = describe_fixes(checkpoint["format"], self._cfg)
        self._freezing = [set(state[key]) for key in ("frozen", "in_eval_mode") if key in state]

    def before_run(self, runner: Runner) -> None:
        self._saved_step, self._saved_at = runner.steps_done, time.monotonic()
        if runner.rank == 0:
            self._keeper.store.set_aside_after(runner.steps_done)
        if runner.finished and not runner.is_mid_step:
            if self._has_final:  # else the edit may mend the `after_run` that failed
                refuse_changed_plugins(self._saved_plugins, self._record.plugins, self._cfg)
            runner.logger.info(
                f"The run in {self._folder} is finished, at step {runner.steps_done} of {runner.max_iters}. "
                "A larger SOLVER.MAX_EPOCHS or SOLVER.MAX_ITER extends it."
            )
            return
        if runner.steps_done:
            runner.logger.info(f"Resuming at step {runner.steps_done} of {runner.max_iters}.")
        for fix in self._fixes:
            runner.logger.info(f"This run was saved by an earlier Visionrig. {fix}")
        self._has_final = False
        if runner.rank == 0:
            self._keep_final_weights(runner)
            self._keep_plugins(runner)
            if edited := write_config(self._folder, self._record.config):
                runner.logger.info(f"config.yaml had been edited. That file is now {edited}")

    def at_start(self, runner: Runner) -> None:
        """After every `before_run`, where a hook may freeze what it has thawed since."""
        if self._freezing:
            restore_freezing(runner.model, *self._freezing)
        if self._is_stop_pending:  # not sooner, or it would act before the step at which it was due
            runner.request_stop()

    def before_train_iter(self, runner: Runner) -> None:
        if (before := self._last_rate) is not None:
            self._last_rate, rate = None, float(runner.optimizer.param_groups[0]["lr"])
            if not math.isclose(before, rate, rel_tol=0.01):
                runner.logger.warning(
                    f"The learning rate jumps from {before:.3g} to {rate:.3g}, since the schedule is stretched over "
                    f"the new length of {runner.max_iters} steps."
                )

    def after_train_iter(self, runner: Runner) -> None:
        if self._seconds and time.monotonic() - self._saved_at >= self._seconds:
            runner.request_save()

    def at_evaluation_start(self, runner: Runner) -> None:
        """An evaluation can outlast a signal's notice, and its hooks may swap the weights. So this state is kept."""
        if self._saved_step == runner.steps_done:
            return
        self._before_evaluation = self._snapshot(runner)
        if self._is_due(runner):
            self._write(runner, self._before_evaluation)

    def at_save(self, runner: Runner) -> None:
        self._before_evaluation = None
        self._keeper.raise_if_failed()
        if self._is_due(runner):
            self._write(runner, self._snapshot(runner))
        elif self._has_copied and not self._keeper.holds_copy:
            self._has_copied = False
            return_free_memory()

    def at_interrupt(self, runner: Runner) -> None:
        if self._saved_step != runner.steps_done:
            self._write(runner, self._snapshot(runner) if self._before_evaluation is None else self._before_evaluation)
        self._keeper.part()

    def at_finish(self, runner: Runner) -> None:
        self._keeper.wait_for_disk()
        # With a shorter length than the run has passed, these weights are not that run's end.
        if runner.steps_done <= runner.max_iters:
            self._write_final_weights(runner)
        self._keeper.finish(runner.stop_if_signalled)

    def close(self) -> None:
        with self._lock:
            self._keeper.close()

    def _write_final_weights(self, runner: Runner) -> None:
        """Writes those of the two files that are not of this step already."""
        record, file, bare = self._record, self._folder / FINAL_WEIGHTS, self._cfg.CHECKPOINT.MODEL_FILE
        if not self._has_final:
            runner.call("before_save")
            write_weights(file, runner.model, record.config, record.vocabulary, runner.steps_done, record.split)
            runner.logger.info(f"The final weights are in {file}")
        if bare and runner.rank == 0:
            is_current = self._has_final and Path(bare).exists() and Path(bare).stat().st_mtime >= file.stat().st_mtime
            if not is_current:
                save_plain(load_plain(file)["model"], Path(bare), add_checksum)

    def _keep_final_weights(self, runner: Runner) -> None:
        """Copies them under their step, for a run that goes on after them."""
        if (file := self._folder / FINAL_WEIGHTS).exists() and is_intact(file):
            content = load_plain(file, mmap=True)
            length = run_length(stored_cfg(content["config"]), runner.iters_per_epoch)
            kept = self._folder / KEPT_WEIGHTS.format(content.get("iter", min(length, runner.steps_done)))
            if not (kept.exists() and filecmp.cmp(file, kept, shallow=False)):
                with atomic_write(kept) as partial:
                    shutil.copyfile(file, partial)
                runner.logger.info(f"The run's earlier final weights are kept as {kept}")

    def _keep_plugins(self, runner: Runner) -> None:
        if self._saved_plugins != self._record.plugins and self._record.plugins:
            copy = keep_copy(read_plugins(self._cfg.PLUGINS), self._folder, runner.steps_done)
            if changed := changed_files(self._saved_plugins, self._record.plugins):
                runner.logger.warning(
                    f"These plugins have changed since the last checkpoint, and the run goes on with them as they are "
                    f"now: {some_of(changed, 20)}. A copy is in {copy}"
                )

    def _is_due(self, runner: Runner) -> bool:
        return runner.is_due(self._period) or runner.should_save

    def _snapshot(self, runner: Runner) -> dict[str, Any]:
        """A copy that training does not touch. Every process calls this, and those that write get it."""
        runner.call("before_save")
        self._keeper.wait_for_disk()
        self._has_copied = True
        record, training = self._record, training_state(runner)
        if not training:
            return {}
        training |= {"first_world_size": record.first_world_size, "data": record.data}
        training |= {
            "plugins": record.plugins,
            "directions": record.directions,
            "earlier_split": record.earlier.stored(),
        }
        weights = host_copy(runner.model.state_dict())
        content = weight_file_content(weights, record.config, record.vocabulary, runner.steps_done, record.split)
        return content | {"training": training}

    def _write(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._saved_step, self._saved_at = runner.steps_done, time.monotonic()
        self._keeper.write(checkpoint, is_sharded(runner.model))
