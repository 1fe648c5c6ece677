"""The `Checkpointer`, through which hooks restore a run and write its checkpoints and weight files."""

import filecmp
import math
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from framework.checkpoint.config_diff import refuse_changed_plugins
from framework.checkpoint.folder import write_config
from framework.checkpoint.lock import lock_run_folders
from framework.checkpoint.migration import describe_fixes
from framework.checkpoint.newest import has_final_weights
from framework.checkpoint.plugin_source import changed_files, keep_copy, read_plugins
from framework.checkpoint.provenance import record_start
from framework.checkpoint.record import FINAL_WEIGHTS, KEPT_WEIGHTS, RunRecord
from framework.checkpoint.store import CheckpointStore
from framework.checkpoint.writer import BackgroundWriter
from framework.config.derived import checkpoint_dir, output_dir, run_length
from framework.config.node import stored_cfg
from framework.distributed import comm
from framework.distributed.dtensor import is_sharded
from framework.engine.runner import Runner
from framework.engine.state import load_from_rank0, restore_training_state, training_state
from framework.errors import UserError, some_of
from framework.io.files import atomic_write
from framework.runtime.log import logger
from framework.runtime.memory import return_free_memory
from framework.solver.param_groups import learning_rates
from framework.structures import host_copy
from framework.tasks.build import build_task
from framework.weights.checksum import add_checksum, is_intact
from framework.weights.torch_file import load_plain, save_plain
from framework.weights.weight_file import architecture_of, weight_file_content, write_weights

# How long a stopping run waits for its uploads. Launchers kill a process 30 seconds after its signal.
_LAST_UPLOAD_SECONDS = 10


class Checkpointer:
    """Restores a run, writes its checkpoints in the background, and uploads them. All methods are collective.

    It knows how to save, and the hook that it is supplied to decides when.
    """

    def __init__(self, record: RunRecord) -> None:
        self._record, self._cfg = record, stored_cfg(record.config)
        self._folder, self._url = output_dir(self._cfg), self._cfg.CHECKPOINT.REMOTE
        self._store = CheckpointStore(checkpoint_dir(self._cfg))
        self._mirror = None
        if self._url:
            from framework.checkpoint.remote.mirror import Mirror

            self._mirror = Mirror(self._url, record, self._store)
        self._writer = BackgroundWriter(self._store, self._cfg, self._mirror)
        self._lock = ExitStack()
        self._has_copied = self._has_final_weights = False
        self._saved_plugins: dict[str, str] = {}
        self._fixes: list[str] = []
        self._lr_before_extension: float | None = None

    def restore(self, runner: Runner) -> None:
        """Loads the newest good checkpoint into the runner, if there is one."""
        self._lock.enter_context(lock_run_folders(self._cfg))
        # Rank 0 wrote it, and the other hosts may not see its disk.
        checkpoint = load_from_rank0(runner, self._store.load_newest)
        if checkpoint is None:
            return
        try:
            runner.model.load_state_dict(checkpoint["model"])
        except RuntimeError as error:
            raise UserError(f"The model's code no longer fits the run in {self._folder}. {error}") from None
        restore_training_state(runner, checkpoint["training"])
        runner.saved_in = checkpoint["config"]["OUTPUT_DIR"]
        self._saved_plugins = checkpoint["training"]["plugins"]
        self._has_final_weights = comm.run_on_rank0(lambda: has_final_weights(self._folder, checkpoint))
        self._fixes = describe_fixes(checkpoint["format"], self._cfg)
        if run_length(stored_cfg(checkpoint["config"]), runner.iters_per_epoch) != runner.max_iters:
            self._lr_before_extension = float(learning_rates(runner.optimizer)["lr"])

    def start(self, runner: Runner) -> None:
        """Logs where the run stands and, unless it is finished, writes config.yaml, provenance.json and its plugins."""
        if runner.rank == 0:
            self._store.set_aside_after(runner.steps_done)
        if runner.was_finished:
            if self._has_final_weights:  # else the edit may mend the `after_run` that failed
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
        self._has_final_weights = False
        if runner.rank == 0:
            self._keep_final_weights(runner)
            self._keep_plugins(runner)
            record_start(self._folder, runner.cfg, self._record, runner.max_iters, runner.steps_done > 0)
            if edited := write_config(self._folder, self._record.config):
                runner.logger.info(f"config.yaml had been edited. That file is now {edited}")

    def snapshot(self, runner: Runner) -> dict[str, Any]:
        """Calls `before_save`, and returns a copy of the run's state for `write`. It is empty on idle ranks."""
        runner.call("before_save")
        self._writer.wait()
        self._has_copied = True
        record, training = self._record, training_state(runner)
        if not training:
            return {}
        weights = host_copy(runner.model.state_dict())
        details = self._details(runner) | {"architecture": architecture_of(runner.model)}
        content = weight_file_content(
            weights, record.config, record.vocabulary, runner.steps_done, record.split, **details
        )
        return content | {"training": training | record.training_fields()}

    def write(self, runner: Runner, snapshot: dict[str, Any]) -> None:
        """Starts writing a snapshot as a checkpoint."""
        self._writer.write(snapshot, is_sharded(runner.model))

    def poll(self) -> None:
        """Raises if a write or an upload has failed, and frees a written snapshot's memory. Call it on every step."""
        self._writer.raise_if_failed()
        if self._mirror:
            self._mirror.raise_if_refused()
        if self._has_copied and not self._writer.holds_copy:
            self._has_copied = False
            return_free_memory()

    def warn_if_lr_jumped(self, runner: Runner) -> None:
        """Warns once, before a resumed run's first step, if a new length has moved the learning rate."""
        if (before := self._lr_before_extension) is not None:
            self._lr_before_extension, now = None, float(learning_rates(runner.optimizer)["lr"])
            if not math.isclose(before, now, rel_tol=0.01):
                runner.logger.warning(
                    f"The learning rate jumps from {before:.3g} to {now:.3g}, since the schedule is stretched over "
                    f"the new length of {runner.max_iters} steps."
                )

    def write_weights(self, runner: Runner, name: str) -> None:
        """Calls `before_save`, and writes the model as it is now to the weight file `name` in OUTPUT_DIR."""
        runner.call("before_save")
        record, file, details = self._record, self._folder / name, self._details(runner)
        write_weights(file, runner.model, record.config, record.vocabulary, runner.steps_done, record.split, **details)

    def finish(self, runner: Runner) -> None:
        """Writes model_final.pth and CHECKPOINT.MODEL_FILE, and waits until the remote store has the whole run."""
        self._writer.wait()
        # If the run has been given a length that it had already passed, these weights are not that run's end.
        if runner.steps_done <= runner.max_iters:
            self._write_final_weights(runner)
        if not self._mirror:
            return
        self._mirror.request()
        if not self._mirror.wait(patience := self._cfg.CHECKPOINT.REMOTE_TIMEOUT, runner.stop_if_signalled):
            raise UserError(
                f"The run is finished and saved on this machine, but {self._url} has failed for {patience:g} s "
                "(CHECKPOINT.REMOTE_TIMEOUT). The same command uploads it."
            )
        logger.info(f"The run is mirrored in {self._url}")

    def flush(self) -> None:
        """Waits until the last checkpoint is on the disk, and briefly for its upload."""
        self._writer.wait()
        if self._mirror:
            self._mirror.request()
            if not self._mirror.wait(_LAST_UPLOAD_SECONDS):
                logger.warning(f"The last checkpoint is on this machine alone: {self._url} could not be reached.")

    def close(self) -> None:
        """Ends the background work, and releases the run's folders."""
        with self._lock:
            # A write that is still going on means that the run has failed, and that failure is the one to report.
            with suppress(Exception):
                self._writer.wait()
            if self._mirror:
                self._mirror.close(_LAST_UPLOAD_SECONDS)

    def _details(self, runner: Runner) -> dict[str, Any]:
        """Returns what else a weight file needs for predicting. The operating point is the latest evaluation's."""
        return {
            "operating_point": build_task(self._cfg).operating_point(runner.results),
            "image_size": self._record.image_size,
        }

    def _write_final_weights(self, runner: Runner) -> None:
        """Writes whichever of the two files is not of this step already."""
        file, had_final = self._folder / FINAL_WEIGHTS, self._has_final_weights
        if not had_final:
            self.write_weights(runner, FINAL_WEIGHTS)
            runner.logger.info(f"The final weights are in {file}")
        if self._cfg.CHECKPOINT.MODEL_FILE and runner.rank == 0:
            bare = Path(self._cfg.CHECKPOINT.MODEL_FILE)
            if not (had_final and bare.exists() and bare.stat().st_mtime >= file.stat().st_mtime):
                save_plain(load_plain(file)["model"], bare, add_checksum)

    def _keep_final_weights(self, runner: Runner) -> None:
        """Copies model_final.pth to a name with its step, since this run goes on and will replace it."""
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
