"""Two hosts, as two network namespaces that are joined to each other and to nothing else."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.photos import on_photos, write_photos
from tests.processes import free_port
from tests.runs import TOY, TRAIN_NET, assert_equals_one_process, train_on_hosts

ADDRESSES = ("10.77.0.1", "10.77.0.2")


@pytest.fixture
def hosts():
    """The namespaces' names."""
    names = [f"visionrig-{os.getpid()}-{rank}" for rank in (0, 1)]
    try:
        for name in names:
            if (made := subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)).returncode:
                pytest.skip(f"cannot make a network namespace: {made.stderr.strip()}")
        commands = [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
        for name, address in zip(names, ADDRESSES, strict=True):
            commands += [f"-n {name} {each}" for each in (f"addr add {address}/24 dev wire", "link set wire up")]
            commands += [f"-n {name} link set lo up"]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.netns
@pytest.mark.parametrize("master", ["host-0", ADDRESSES[0]])
def test_hosts_connect_though_each_ones_name_resolves_to_loopback(toy, hosts, master):
    def run(rank):
        # As Debian and Ubuntu write it.
        lines = ["127.0.0.1 localhost", f"127.0.1.1 host-{rank}", f"{ADDRESSES[1 - rank]} host-{1 - rank}"]
        Path(f"hosts_{rank}").write_text("\n".join(lines) + "\n")
        train = shlex.join([sys.executable, str(TRAIN_NET), "--config", str(TOY), "DISTRIBUTED.TIMEOUT", "60"])
        script = f"hostname host-{rank} && mount --bind hosts_{rank} /etc/hosts && {train}"
        variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": master, "MASTER_PORT": "29500"}
        command = ["ip", "netns", "exec", hosts[rank], "unshare", "--uts", "--mount", "sh", "-c", script]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, (0, 1)):
            assert result.returncode == 0, result.stdout + result.stderr
    assert_equals_one_process(toy("OUTPUT_DIR", "one"))


SLOW_DISK = """
import os, time
from framework.data.images import cache_builder as caching

def slowly(*arguments, build=caching._build):
    time.sleep(12 * (os.environ["RANK"] == "1" and "TRAIN" in arguments[0].purpose))
    build(*arguments)

caching._build = slowly
"""


@pytest.mark.slow
def test_a_host_may_take_longer_than_the_timeout_over_its_image_cache():
    write_photos()
    Path("slow_disk.py").write_text(SLOW_DISK)
    plugins = [str(TOY.with_name("toy_plugin.py")), "slow_disk.py"]
    Path("run.yaml").write_text(on_photos("PLUGINS", plugins, "DATALOADER.CACHE", True).dump())
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common["GLOO_SOCKET_IFNAME"] = "lo"
    command = ("--config", "run.yaml", "DISTRIBUTED.TIMEOUT", 8)
    hosts = [(command, common | {"RANK": rank, "VISIONRIG_CACHE": f"disk_{rank}"}) for rank in "01"]
    printed, _ = train_on_hosts(*hosts)
    assert "The final weights" in printed
