"""Reads a detector that transformers has saved, from the Hugging Face Hub or a folder."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from framework import UserError, is_out_of_resources, some_of

_OLDEST_TRANSFORMERS = (5, 27)  # earlier ones count D-FINE's denoising queries in its main loss
_NOT_ARCHITECTURE = re.compile(r"_.*|.*_implementation|auto_map")
_INSTALL = "pip install 'visionrig[transformers]'"
# Of COCO's ids up to 90, these have no annotations. A checkpoint may name them, as `hat` or `door`, but never saw one.
_UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def import_transformers() -> Any:
    if missing := [name for name in ("transformers", "timm") if find_spec(name) is None]:
        raise UserError(f"The model 'hf_detector' needs {' and '.join(missing)}: {_INSTALL}")
    if tuple(map(int, (version := metadata.version("transformers")).split(".")[:2])) < _OLDEST_TRANSFORMERS:
        raise UserError(f"The model 'hf_detector' needs transformers 5.27 or later, not {version}: {_INSTALL}")
    import transformers

    return transformers


@dataclass(frozen=True)
class Checkpoint:
    """Reads `source`: a folder, or `owner/repo[@revision]` with or without `hf://`. None of its files runs code."""

    source: str

    def read_config(self) -> dict[str, Any]:
        """Returns the model's config as plain values, with every default written out."""
        with self._reading() as (transformers, options):
            config = transformers.AutoConfig.from_pretrained(**options, trust_remote_code=False)
        return plain_config(json.loads(config.to_json_string(use_diff=False)))

    def read_processor(self) -> Any:
        with self._reading() as (transformers, options):
            return transformers.AutoImageProcessor.from_pretrained(**options, trust_remote_code=False)

    def read_state(self) -> dict[str, Tensor]:
        """Returns the tensors under today's names, to which transformers converts the file's."""
        with self._reading() as (transformers, options):
            model, report = transformers.AutoModelForObjectDetection.from_pretrained(
                **options, trust_remote_code=False, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self.source} is not a whole detector. It lacks {some_of(missing)}.")
        return model.state_dict()

    def read_pixel_statistics(self) -> tuple[list[float], list[float]]:
        """Returns the mean and deviation, on the scale of 0 to 255, that do what its image processor does."""
        processor = self.read_processor()
        unit = 1 / processor.rescale_factor if processor.do_rescale else 1
        # D-FINE's processor lists ImageNet's statistics, and does not apply them.
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
        return [round(float(unit * each), 4) for each in mean], [round(float(unit * each), 4) for each in std]

    @contextmanager
    def _reading(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yields transformers and the arguments that locate the checkpoint, and silences its reports and bars."""
        folder, transformers = Path(os.path.expanduser(self.source)), import_transformers()
        name, _, revision = self.source.removeprefix("hf://").strip("/").partition("@")
        if folder.is_dir() and not (folder / "config.json").is_file():
            raise UserError(f"{folder} has no config.json. Give a folder that transformers' `save_pretrained` wrote.")
        if not folder.is_dir() and (name.count("/") != 1 or self.source.startswith(("/", ".", "~"))):
            raise UserError(f"{self.source} is neither a folder nor a repository on the Hub, such as owner/repo.")
        location = {"pretrained_model_name_or_path": folder if folder.is_dir() else name, "revision": revision or None}
        logging = transformers.logging
        level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield transformers, location
        except Exception as error:  # what a broken download or file raises depends on the library that reads it
            if is_out_of_resources(error):
                raise
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            offline = "" if folder.is_dir() else " Without a network, give a folder with a copy of the repository."
            raise UserError(f"{self.source} cannot be loaded: {cause}{offline}") from None
        finally:
            logging.set_verbosity(level)
            if has_bars:
                logging.enable_progress_bar()


def trained_classes(config: dict[str, Any]) -> list[str]:
    """Returns the class of each row of a checkpoint's head, or "" for a row that was never trained."""
    names = [str(config["id2label"][row]) for row in sorted(config["id2label"], key=int)]
    is_by_coco_id = len(names) > 90 and (names[1], names[90]) == ("person", "toothbrush")
    unused = _UNUSED_COCO_IDS if is_by_coco_id else ()
    return ["" if row in unused or name == "N/A" else name for row, name in enumerate(names)]


def plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy without the keys that hold a local path, or could have transformers fetch code or weights."""
    kept = {key: value for key, value in config.items() if not _NOT_ARCHITECTURE.fullmatch(str(key))}
    return {key: plain_config(value) if isinstance(value, Mapping) else value for key, value in kept.items()} | (
        {"use_pretrained_backbone": False} if "use_pretrained_backbone" in kept else {}
    )
