"""The transform that makes several differently augmented views of an image."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from framework.data.images.convert import size_of
from framework.data.inverse_transform import InverseTransform
from framework.data.transforms.geometric import SPATIAL
from framework.data.transforms.transform import Transform
from framework.errors import UserError
from framework.registry import TRANSFORMS
from framework.structures import find_leaves
from framework.tasks.collate import Sample

Pipeline = Sequence[Annotated[Transform, TRANSFORMS]]


@TRANSFORMS.register("views")
class Views:
    """Makes a tuple of views. Each goes through `transforms` with its own random numbers, and then its list in `each`.

    There are `count` views, which is by default one for each of those lists, or else two. With `geometry`, an
    unlabelled image's target becomes each view's `InverseTransform`, by which boxes are mapped between the views.
    """

    def __init__(
        self,
        transforms: Pipeline | None = None,
        each: Sequence[Pipeline] | None = None,
        count: int | None = None,
        mirrored_labels: Mapping[int, int] | None = None,
        geometry: bool = False,
    ) -> None:
        if count is not None and (count < 1 or (each and count != len(each))):
            raise UserError(f"views' count is at least 1, and equals the number of lists in `each`. It is {count}.")
        self._pipelines = [[*(transforms or ()), *own] for own in each or [()] * (count or 2)]
        mirrors = any(transform.options["mirrors"] for pipeline in self._pipelines for transform in pipeline)
        self._changes_labels = bool(mirrored_labels) and mirrors
        self._reports_geometry = geometry

    def __call__(self, sample: Sample) -> Sample:
        image, target = sample
        if isinstance(image, tuple):
            raise UserError("`views` takes one image, but this sample has several views already.")
        if find_leaves(SPATIAL, target):
            raise UserError("its boxes or masks cannot follow several `views`. Use those on an unlabelled stream.")
        if self._changes_labels and target is not None:
            raise UserError(
                "a flip inside `views` would give them different labels, as some classes change places in a mirror. "
                "Put the flip before `views`, or set INPUT.CLASS_FLIP_PAIRS []."
            )
        if self._reports_geometry and target is not None:
            raise UserError(
                "`views` puts its `geometry` in the place of the target, so use it on an unlabelled stream."
            )
        views, size = [], size_of(image)
        for pipeline in self._pipelines:
            view = (
                image.clone(),
                InverseTransform.probe(size) if self._reports_geometry else target,
            )  # a transform may work in place
            for transform in pipeline:
                view = transform(view)
            views.append(view)
        if self._reports_geometry:
            target = tuple(InverseTransform.from_probe(probe, size, may_flip=True) for _, probe in views)
        return tuple(pixels for pixels, _ in views), target
