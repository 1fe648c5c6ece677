"""Reads the variables of torchrun, or of any other launcher that sets RANK and WORLD_SIZE, as `--num-procs` does."""

import os

from framework.distributed.placement import Placement, number


def placement() -> Placement | None:
    if "WORLD_SIZE" not in os.environ:
        return None
    return Placement(number("RANK", 0), number("WORLD_SIZE"), number("LOCAL_RANK", 0), number("LOCAL_WORLD_SIZE", 1))


def launch_id() -> str | None:
    """Returns torchrun's run id, which stays the same through restarts, or None without torchrun."""
    return os.environ.get("TORCHELASTIC_RUN_ID")


def may_be_restarted() -> bool:
    return number("TORCHELASTIC_MAX_RESTARTS", 0) > 0


def elastic_advice() -> str | None:
    """Returns a warning if torchrun's settings would make a restart on other nodes fail."""
    if may_be_restarted() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return (
            "On several nodes, or if one may join, restarts fail with these settings of torchrun. Give it "
            "--rdzv-backend c10d, with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 in its environment."
        )
    return None
