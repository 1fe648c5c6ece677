import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from framework import HOOKS, TRANSFORMS, Hook, make_data_loader, train
from tests.runs import final_weights, train_net
from tests.small_files import write_cifar10


@pytest.mark.git
def test_the_log_starts_with_versions_device_and_git_commit(toy):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    Path("notes.txt").write_text("a")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"], ["tag", "-am", "One", "v1"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    Path("notes.txt").write_text("changed")
    train(toy("SOLVER.MAX_ITER", 1))
    first = Path("output/toy/log.txt").read_text().splitlines()[0]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert all(text in first for text in (torch.__version__, "Device: cpu", f"Git commit: {commit}-dirty"))


def test_the_choice_of_kernels_holds_for_the_run_alone(toy):
    def choices():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.enabled

    during = set()

    @HOOKS.register("reads_kernels")
    class ReadsKernels(Hook):
        def before_train_iter(self, runner):
            during.add(choices())

    train(toy("DETERMINISTIC", True, "CUDNN_ENABLED", False, "HOOKS", "reads_kernels"))
    assert (during, choices()) == ({(True, False)}, (False, True))


def test_transforms_get_one_thread_with_or_without_workers_and_the_model_keeps_its_own(toy):
    @TRANSFORMS.register("counts_threads")
    def counts_threads(sample):
        return sample[0], torch.get_num_threads()

    torch.set_num_threads(2)
    try:
        for workers in (0, 1):
            loader = make_data_loader(
                toy("INPUT.TRAIN_TRANSFORMS", "counts_threads", "DATALOADER.NUM_WORKERS", workers)
            )
            assert (next(loader)[1].tolist(), torch.get_num_threads()) == ([1] * 5, 2)
            loader.close()
    finally:
        torch.set_num_threads(1)


@pytest.mark.cuda
@pytest.mark.parametrize("cudnn", [True, False])
def test_with_deterministic_kernels_a_gpu_run_resumes_bit_for_bit(cudnn):
    write_cifar10("c")
    command = ("--config", "cifar10_cnn", "c", "--batch-size", 8, "DETERMINISTIC", True, "CUDNN_ENABLED", cudnn)
    for folder, steps in (("resumed", 7), ("resumed", 20), ("whole", 20)):
        train_net(*command, "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", steps, env={"PROCESSOR": "gpu"})
    torch.testing.assert_close(final_weights("resumed"), final_weights("whole"), rtol=0, atol=0)
