"""What a process makes of its machine: its cores, a GPU that it cannot use, and a Mac's."""

import os
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from framework import UserError, make_data_loader, train
from framework.data.build import memory_format
from framework.distributed import cores, device
from framework.distributed import process_group as joining


@pytest.fixture
def container(monkeypatch):
    """Returns a function that puts this process in a cgroup, on a host of 96 cores."""

    def enter(membership, files):
        for name, text in {"membership": membership, **files}.items():
            Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
            Path("cgroup", name).write_text(text + "\n")

    monkeypatch.setattr(cores, "_MEMBERSHIP", Path("cgroup/membership"))
    monkeypatch.setattr(cores, "_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(96)), raising=False)
    return enter


def v1(quota):
    return {"cpu,cpuacct/cpu.cfs_quota_us": str(quota), "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 96),
        ("0::/", {"cpu.max": "750000 100000"}, 8),
        ("0::/", {"cpu.max": "20000000 100000"}, 96),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("5:memory:/docker/a\n3:cpu,cpuacct:/docker/a", v1(1200000), 12),
        ("3:cpu,cpuacct:/", v1(-1), 96),
    ],
)
def test_the_usable_cores_are_within_the_containers_quota(container, membership, files, expected):
    container(membership, files)
    assert cores.usable_cores() == expected


@pytest.mark.cuda
@pytest.mark.parametrize(("quota", "workers"), [("max", 95), ("2400000", 23)])
def test_a_gpu_gets_a_worker_for_each_of_those_cores_but_one(toy, container, quota, workers):
    container("0::/", {"cpu.max": f"{quota} 100000"})
    cfg = toy("MODEL.DEVICE", "cuda", "DATALOADER.NUM_WORKERS", None, "SOLVER.MAX_ITER", 1000)
    assert make_data_loader(cfg).num_workers == workers


@pytest.fixture
def unusable_gpu(monkeypatch):
    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old (found version 11040).", stacklevel=1)
        return False

    Path("nvidia0").touch()
    monkeypatch.setattr(device, "_DEVICE_FILES", Path.cwd())
    monkeypatch.setattr(device, "_has_nvidia_gpu", device._has_nvidia_gpu.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("unusable_gpu")
@pytest.mark.filterwarnings("ignore:The NVIDIA driver")
@pytest.mark.parametrize(("cuda", "fix"), [("13.0", "Update the driver.*too old"), (None, "Install a CUDA build")])
def test_a_gpu_that_cannot_be_used_is_an_error_that_names_the_fix(toy, monkeypatch, cuda, fix):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(UserError, match=fix) as raised:
        train(toy("MODEL.DEVICE", "auto"))
    assert "MODEL.DEVICE cpu" in str(raised.value)
    assert not Path("output").exists()
    assert train(toy("MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", 1))


@pytest.mark.usefixtures("unusable_gpu")
def test_a_gpu_that_is_hidden_on_purpose_is_no_error(toy, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device(toy("MODEL.DEVICE", "auto")).type != "cuda"


@pytest.mark.cuda
def test_a_gpu_older_than_pytorchs_kernels_is_refused(toy, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    with pytest.raises(UserError, match=r"is sm_61, but PyTorch .* is built for sm_75 and later"):
        train(toy("MODEL.DEVICE", "auto"))


def test_mps_never_gets_channels_last(toy, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    layouts = [memory_format(toy("MODEL.DEVICE", name, "MODEL.CHANNELS_LAST", True)) for name in ("cpu", "mps")]
    assert layouts == [torch.channels_last, torch.contiguous_format]


@pytest.mark.parametrize(
    ("kind", "settings", "backend", "seconds"),
    [
        ("cuda", (), "cpu:gloo,cuda:nccl", 600),
        ("cuda", ("DISTRIBUTED.BACKEND", "nccl"), "nccl", 600),
        ("cuda", ("DISTRIBUTED", "{BACKEND: gloo, TIMEOUT: 45}"), "gloo", 45),
        ("cpu", (), "gloo", 1800),
    ],
)
def test_the_process_group_has_the_backend_and_timeout_of_the_docs(toy, monkeypatch, kind, settings, backend, seconds):
    def stop(*arguments, timeout, **options):
        raise KeyError(*arguments, timeout)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(joining, "_store", lambda *arguments: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", stop)
    with pytest.raises(KeyError) as raised, joining.process_group(toy(*settings), torch.device(kind)):
        pass
    assert raised.value.args == (backend, timedelta(seconds=seconds))
