"""Translates apex's OPT_LEVEL into SOLVER.PRECISION and MODEL.CHANNELS_LAST."""

from framework.config.node import Config
from framework.errors import UserError

_REMARKS = {
    "O2": " The weights stay in fp32, as O2's master weights do.",
    "O3": " O3's fp16 weights with no loss scaling are unstable, so it runs as O1.",
}


def precision_name(cfg: Config) -> str:
    if not cfg.OPT_LEVEL:
        return cfg.SOLVER.PRECISION
    name = "fp32" if cfg.OPT_LEVEL == "O0" else "fp16"
    if cfg.SOLVER.PRECISION not in ("auto", name):
        raise UserError(
            f"{cfg.where('OPT_LEVEL')} {cfg.OPT_LEVEL} means {name}, but {cfg.SOLVER.where('PRECISION')} is "
            f"{cfg.SOLVER.PRECISION}. Leave out OPT_LEVEL, or set SOLVER.PRECISION auto."
        )
    return name


def channels_last_choice(cfg: Config) -> bool | None:
    return True if cfg.OPT_LEVEL == "O4" and cfg.MODEL.CHANNELS_LAST is None else cfg.MODEL.CHANNELS_LAST


def describe_opt_level(cfg: Config) -> str:
    keys = [f"SOLVER.PRECISION {precision_name(cfg)}"]
    if cfg.OPT_LEVEL != "O0":
        keys.append(f"SOLVER.LOSS_SCALE {cfg.SOLVER.LOSS_SCALE}")
    if cfg.OPT_LEVEL == "O4":
        keys.append(f"MODEL.CHANNELS_LAST {str(channels_last_choice(cfg)).lower()}")
    return f"OPT_LEVEL {cfg.OPT_LEVEL} runs without apex, as {', '.join(keys)}.{_REMARKS.get(cfg.OPT_LEVEL, '')}"
