"""Exports a trained model to ONNX: traces it, checks the graph against PyTorch, and adds its metadata."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from torch import Tensor

from framework.data.build import make_test_mapper
from framework.data.images.convert import as_bands
from framework.data.transforms.geometric import height_and_width
from framework.errors import UserError, is_out_of_memory
from framework.registry import TRANSFORMS
from framework.runtime.log import logger
from framework.runtime.seeding import preserve_random_state
from framework.workbench.export.cases import Case, draw_test_image, fix_batch, make_check_cases, make_trace_case
from framework.workbench.export.compare import Mismatch, Session, compare_rows, compare_values
from framework.workbench.export.metadata import make_metadata
from framework.workbench.export.network import Network
from framework.workbench.export.tracing import fix_threshold, trace
from framework.workbench.trained import Trained

_PHOTO = (480, 640)
_LONGEST_CAUSE = 400  # the exporter's errors can hold the whole graph
_GIVE_AN_IMAGE = "Give an image like those that it was trained on, with --input."


def with_one_size(trained: Trained, image_file: Path | None) -> Trained:
    """Returns the model with test transforms that give one size, as a file of fixed shapes needs.

    Where they give many, that size is the one that they give `image_file`, or else the run's training images.
    """
    if any(TRANSFORMS.entry(each.NAME).options["sets_scale"] for each in trained.cfg.INPUT.TEST_TRANSFORMS):
        raise UserError(
            "These weights keep each image at a fixed scale, so their inputs vary in size. Leave out --batch."
        )
    with preserve_random_state():
        image, has_one_size = _prepare_image(trained, image_file, trained.image_size or _PHOTO)
    if has_one_size or not trained.cfg.INPUT.TEST_TRANSFORMS:
        return trained
    cfg, (height, width) = trained.cfg.thawed(), image.shape[1:]
    steps = [{"NAME": each.NAME, "ARGS": each.ARGS.to_dict()} for each in cfg.INPUT.TEST_TRANSFORMS]
    cfg.INPUT.TEST_TRANSFORMS = [*steps, {"NAME": "resize", "ARGS": {"input_size": [height, width]}}]
    cfg.freeze()
    logger.warning(
        f"With --batch the file takes {width}x{height} pixels only, so images of another shape are stretched. "
        "For another size, give --input an image of that shape."
    )
    return replace(trained, cfg=cfg)


def export(trained: Trained, image_file: Path | None = None, batch: int | None = None) -> bytes:
    """Returns the content of the ONNX file, once it has passed the check. The model has to be on the CPU.

    With `batch`, the graph takes that many images of one size, and its outputs have fixed shapes.
    """
    if batch and trained.task.export_rows != "batch":
        trained.task.require("export_padded_outputs", "--batch")
    with preserve_random_state():
        image, has_one_size = _prepare_image(trained, image_file)
        network = Network(trained, normalises=not image.is_floating_point())
        if not (has_one_size or network.takes_any_size):
            raise UserError(
                "This model's graph takes one size of image, but INPUT.TEST_TRANSFORMS give many. Add "
                "INPUT.TEST_TRANSFORMS resize INPUT.SIZE PIXELS to the command."
            )
        network.takes_any_size &= not batch
        first, cases = _make_cases(network, image.as_subclass(Tensor).float(), image_file)
        if batch:
            first, *cases = fix_batch(network, batch, [first, *cases])
        same_size = [case for case in cases if case.size == first.size]
        try:
            model = _trace_and_check(network, first, cases)
        except UserError as error:
            if not has_one_size or len(same_size) == len(cases):
                raise
            model = _trace_and_check(network, first, same_size)
            logger.warning(f"The file takes {first.size[1]}x{first.size[0]} pixels only. For any size: {error}")
    if not network.normalises:
        logger.warning("INPUT.TEST_TRANSFORMS give floats, so the file takes those, and not pixels from 0 to 255.")
    onnx.helper.set_model_props(model, make_metadata(trained, network))
    return model.SerializeToString()


def _prepare_image(trained: Trained, file: Path | None, drawn_size: tuple[int, int] = _PHOTO) -> tuple[Tensor, bool]:
    """Returns an image after the test transforms, and whether those give every image that size."""
    cfg, mapper = trained.cfg, make_test_mapper(trained.cfg, trained.task, "predict")

    def prepare(source: Path | tuple[int, int]) -> Tensor:
        """Takes a file, or the size of an image to draw."""
        image = source if isinstance(source, Path) else as_bands(draw_test_image(source), mapper.decoder.tones)
        pixels = mapper.map_image(image)[0]
        if not isinstance(pixels, Tensor):
            raise UserError("INPUT.TEST_TRANSFORMS give several views of an image, but an exported graph takes one.")
        return pixels

    if cfg.INPUT.TEST_TRANSFORMS or trained.task.export_rows != "batch":
        image = prepare(file or drawn_size)
        return image, all(prepare(size).shape == image.shape for size in ((300, 200), (200, 500)))
    # With no transforms, batched images all had one size, which the weight file does not record.
    if file:
        return prepare(file), True
    stated = getattr(trained.model, "input_shape", None)
    return prepare(tuple(stated[-2:]) if stated else height_and_width(cfg.INPUT.SIZE)), bool(stated)


def _make_cases(network: Network, image: Tensor, file: Path | None) -> tuple[Case, list[Case]]:
    try:
        first, cases = make_trace_case(network, image), list(make_check_cases(network, image))
    except (RuntimeError, AssertionError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"The model fails on {file or 'an image'} at {image.shape[2]}x{image.shape[1]} pixels. {_GIVE_AN_IMAGE} "
            f"PyTorch says: {_first_line(error)}"
        ) from None
    if wrong := [name for name, output in first.expected.items() if output.isnan().any()]:
        raise UserError(f"The model's {wrong[0]} are NaN in PyTorch. Export the weights of a run that did not diverge.")
    return first, cases


def _trace_and_check(network: Network, first: Case, cases: Sequence[Case]) -> onnx.ModelProto:
    sizes, rows = {case.size for case in cases}, network.task.export_rows
    try:
        model = trace(network, first, cases)
        session = Session(model)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"The model cannot be exported. It has to be traceable, with operators that ONNX has. {_first_line(error)}"
        ) from None
    try:
        results = [(case, session(case)) for case in cases]
        if network.threshold is not None:
            del session
            fix_threshold(model, network.threshold)
            results[0] = (cases[0], Session(model)(cases[0]))
        if network.task.implements("pair_rows"):
            count = sum(compare_rows(network, *pair) for pair in results)
            agreement = f"{count:,} {rows}"
        else:
            count = sum(output.numel() for case in cases for output in case.expected.values())
            difference = max(compare_values(*pair) for pair in results)
            agreement = f"{', '.join(first.expected)} within {difference:.1e}"
    except Mismatch as error:
        raise UserError(
            f"The exported graph is not the model: {_first_line(error)} A trace keeps the branch that it took and "
            "every Python number, such as len(x), int(x) or x.item(). Compute those with tensors, and with x.shape."
        ) from None
    if not count:
        raise UserError(
            f"The export cannot be checked: the model gives no {rows} to compare, or only ties. {_GIVE_AN_IMAGE}"
        )
    where = f"{len(sizes)} sizes" if len(sizes) > 1 else f"{first.size[1]}x{first.size[0]} pixels, its only size"
    logger.info(f"onnxruntime gives PyTorch's {agreement}, on {len(cases)} inputs of {where}.")
    return model


def _first_line(error: Exception) -> str:
    line = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."
