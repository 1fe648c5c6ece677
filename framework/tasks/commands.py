"""The optional methods of a task, which `plan`, `predict`, `export`, `check-data`, `check-model` and `new` call."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from PIL import Image
from torch import Tensor, nn

from framework.errors import UserError
from framework.structures import find_leaves

if TYPE_CHECKING:
    from framework.tasks.plan import Plan
    from framework.tasks.task import Task
    from framework.workbench.plan.survey import Survey

Record = dict[str, Any]


class Tile(NamedTuple):
    """A part of an image, with the records that were predicted for it.

    Attributes:
        window: its x1, y1, x2, y2 in the image.
        size: the (height, width) to which it was reduced. Its records are in those pixels.
        level: 0 for the smallest tiles. Each level covers the image with tiles twice as wide, up to a single one.
    """

    window: tuple[int, int, int, int]
    size: tuple[int, int]
    level: int
    records: Sequence[Record] = ()


class TaskCommands:
    """Declares the optional half of `Task`. docs/extending/commands.md says which command calls what.

    Predictions and ground truth are shown as records: dicts that JSON can hold. These keys have a meaning, and each
    is optional: `label` (a class's name), `score` (from 0 to 1), `box` (x1, y1, x2, y2), `mask` (an (H, W) array of
    booleans, or COCO's RLE) and `keypoints` (x, y and a flag for each point). `corners`, four [x, y] in clockwise
    order, are drawn in place of the box.

    Attributes:
        template: the folder of Jinja templates that `visionrig new` fills in.
        generated_dataset: a registered dataset that draws PIL images, and takes `split` and `size`. It gives `new` its
            sample images, and stands in for missing data in `check-model`.
        generated_size: the (height, width) of those images in `check-model`. By default it is INPUT.SIZE.
        uses_readers: its data is in a layout that READERS read, so `check-data` reads that. Otherwise it loads every
            sample of the config's datasets.
        one_label_per_image: `check-data` reports an image with several classes, or none, as an error.
        export_rows: the name of the first axis of the ONNX outputs. With any other name than `batch`, the graph takes
            one image, and its outputs may have any number of rows.
        overfit_unit: what `count_correct` counts, for messages.
        overfit_advice: what to check if the loss falls but `count_correct` stays low.
    """

    name: str
    template: Path | None = None
    generated_dataset: str = ""
    generated_size: tuple[int, int] | None = None
    uses_readers: bool = False
    one_label_per_image: bool = False
    export_rows: str = "batch"
    overfit_unit: str = "predictions right"
    overfit_advice: str = "the outputs are those that the loss was given, and the loss has the right sign and labels"

    @staticmethod
    def plan(survey: "Survey") -> "Plan | None":
        """Returns the plan for a run on the survey's data, or None if that data is not for this task."""
        return None

    def to_records(self, predictions: Any, threshold: float) -> list[list[Record]]:
        """Returns each image's records, best first, from a batch's predictions as `postprocess` gave them.

        `threshold` is the user's lowest score, for a task that has to decide which records there are.
        """
        raise NotImplementedError

    def prepare_to_predict(self, model: nn.Module, threshold: float, overridden: Sequence[str]) -> None:
        """Sets a trained model up for `predict`, which wants all the records that reach `threshold`.

        `overridden` are the config's keys that the user has set for this prediction.
        """

    def operating_point(self, results: Mapping[str, float | None]) -> dict[str, float]:
        """Returns the `threshold` that an evaluation's results recommend, with any figures that describe it.

        It is stored in the weight files, and is `predict`'s default. Without it, that is 0.5.
        """
        return {}

    def merge_tiles(self, tiles: Sequence[Tile], size: tuple[int, int]) -> list[Record]:
        """Returns the records of an image of (height, width) `size`, best first, from those of its tiles."""
        raise NotImplementedError

    def target_to_records(self, target: Any) -> list[Record]:
        """Returns the records, with no scores, of one training sample's target after the transforms."""
        return []

    def draw(self, image: Image.Image, records: list[Record], scale: float, threshold: float) -> Image.Image:
        """Returns the RGB `image`, resized by `scale`, with the records that reach `threshold` drawn on it.

        Boxes, masks and keypoints are drawn in place. A record with only a label and a score gets a bar underneath.
        """
        shown = [record for record in records if record.get("score", threshold) >= threshold]
        from framework.tasks.drawing import draw_records

        return draw_records(image, shown, cast("Task", self).classes, scale)

    def to_mask_image(self, records: list[Record]) -> Image.Image:
        """Returns one image's records as an image of labels, which `predict` saves as a PNG in masks/."""
        raise NotImplementedError

    def export_outputs(self, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
        """Returns the ONNX graph's outputs by name, for normalised (N, C, H, W) images. This call is traced."""
        outputs = cast("Task", self).forward(model, images)
        if isinstance(outputs, list | tuple):
            outputs = {f"output_{number}": output for number, output in enumerate(outputs)}
        named = outputs if isinstance(outputs, dict) else {"output": outputs}
        if not named or not all(isinstance(output, Tensor) for output in named.values()):
            raise UserError(
                f"The model returns something else than a tensor, or a list or dict of tensors. To export it, the task "
                f"{self.name!r} needs the method `export_outputs`."
            )
        return dict(named)

    def export_padded_outputs(self, model: nn.Module, images: Tensor) -> dict[str, Tensor]:
        """Returns `export_outputs` for several images as (N, D, ...), and the (N,) `count` of each one's real rows."""
        raise NotImplementedError

    def import_outputs(self, outputs: dict[str, Tensor]) -> Any:
        """Undoes `export_outputs`: returns what `forward` gave or, unless `export_rows` is `batch`, an image's part."""
        raise NotImplementedError

    def find_score_filter(self, model: nn.Module) -> nn.Module | None:
        """Returns the layer whose attribute `score_thresh` decides which rows of the output `scores` are kept.

        `export` moves that threshold, so that it has rows to compare however unsure the model is.
        """
        return None

    def pair_rows(self, expected: dict[str, Tensor], actual: dict[str, Tensor]) -> tuple[int, int]:
        """Returns how many rows of PyTorch's outputs have an equal in onnxruntime's, and how many of both have none.

        It is for outputs whose order depends on rounding. Without it, `export` compares element by element.
        """
        raise NotImplementedError

    def check_predictions(self, predictions: Any, count: int) -> str:
        """Describes `postprocess`'s predictions for `count` images, or raises a UserError that says how to fix them."""
        tensors = find_leaves(Tensor, predictions)
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise UserError("They are not finite. Look for a division by zero, or weights that are not initialised.")
        shapes = dict.fromkeys(str(tuple(tensor.shape)) for tensor in tensors)
        return f"tensors of the shape {', '.join(list(shapes)[:3])}" if shapes else f"a {type(predictions).__name__}"

    def count_correct(self, predictions: Any, targets: Any) -> tuple[int, int]:
        """Returns how many of a batch's targets were predicted, and how many there are. The arguments are what
        evaluators get. Without this method, the overfitting check only asks that the loss halves."""
        raise NotImplementedError

    def overfit_samples(self) -> list[tuple[Image.Image, Any]]:
        """Returns a few small (image, target) samples to overfit, where the real data would take too long."""
        return []

    def speed_up_checks(self, model: nn.Module) -> None:
        """Changes the model that `check-model` has built, so that its training steps take less time."""

    def empty_targets(self, targets: Any, count: int) -> Any:
        """Returns a training batch's targets with no objects in the first `count` images."""
        raise NotImplementedError
