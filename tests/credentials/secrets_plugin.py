"""Components whose arguments are secrets, or only look like them."""

from pathlib import Path
from typing import Annotated, Literal

import framework
from framework import HOOKS, MODELS, TRANSFORMS, Hook, Tracker

Declared = Annotated[str, framework.Secret()]


@MODELS.register("mixer_net")
class MixerNet(MODELS.get("toy_net")):
    def __init__(
        self,
        num_classes: int,
        token_mixer: Literal["avgpool", "maxpool"] = "avgpool",
        pool_token: Literal["first", "last"] = "first",
        rare_token: Annotated[str, framework.Secret(False)] = "sks",
        licence: Declared = "",
    ):
        super().__init__(num_classes)
        self.token_mixer, self.licence = token_mixer, licence


@TRANSFORMS.register("stamp")
def stamp(sample, token_mixer: str = "avgpool", licence: Declared = ""):
    Path("stamped").write_text(token_mixer)
    return sample


@TRANSFORMS.register("wraps")
def wraps(inner: Annotated[object, TRANSFORMS]):
    return inner


@HOOKS.register("notify", affects_training=False)
class Notify(Hook):
    def __init__(self, webhook: Declared = "", pin: Annotated[int, framework.Secret()] = 0, **login):
        self.told = {"webhook": webhook, "pin": pin, **login}

    def before_run(self, runner):
        runner.logger.info(f"Logging in with {self.told}")
        if bearer := self.told.get("headers", {}).get("Authorization"):
            runner.logger.info(f"Its token is {bearer.split()[1]}")


@HOOKS.register("notify_more", affects_training=False)
class NotifyMore(Notify):
    def __init__(self, **arguments):
        super().__init__(**arguments)


HOOKS.register("tracked", affects_training=False)(Tracker)
