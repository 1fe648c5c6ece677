"""Exporting a trained model to ONNX: trace it, check the graph against PyTorch, and describe it."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from PIL import Image
from torch import Tensor

from framework.annotations.image_files import read_image
from framework.data.build import evaluation_sample_maker
from framework.data.transforms.geometric import height_and_width
from framework.errors import UserError, is_out_of_memory
from framework.runtime.log import logger
from framework.runtime.seeding import preserve_random_state
from framework.tasks.build import task_of
from framework.workbench.export.cases import Case, checks, example, scene
from framework.workbench.export.compare import Mismatch, Session, compare_detections, compare_logits
from framework.workbench.export.metadata import metadata
from framework.workbench.export.network import Network
from framework.workbench.export.tracing import fix_threshold, traced
from framework.workbench.trained import Trained

_PHOTO = (480, 640)
_LONGEST_CAUSE = 400  # the exporter's errors can hold the whole graph
_GIVE_AN_IMAGE = "Give an image like those that it was trained on, with --input."


def export(trained: Trained, image_file: Path | None = None) -> bytes:
    """The content of the ONNX file, which has passed the check. The model is on the CPU."""
    with preserve_random_state():
        image, has_one_size = _first_image(trained, image_file)
        network = Network(trained, normalises=not image.is_floating_point())
        first, cases = _pytorch_results(network, image.as_subclass(Tensor).float(), image_file)
        same_size = [case for case in cases if case.size == first.size]
        try:
            model = _checked_graph(network, first, cases)
        except UserError as error:
            if not has_one_size or len(same_size) == len(cases):
                raise
            model = _checked_graph(network, first, same_size)
            logger.warning(f"The file takes {first.size[1]}x{first.size[0]} pixels only. For any size: {error}")
    if not network.normalises:
        logger.warning("INPUT.TEST_TRANSFORMS give floats, so the file takes those, and not pixels from 0 to 255.")
    onnx.helper.set_model_props(model, metadata(trained, network))
    return model.SerializeToString()


def _first_image(trained: Trained, file: Path | None) -> tuple[Tensor, bool]:
    """After the test transforms, and whether every image will have its size."""
    cfg, detects = trained.cfg, task_of(trained.cfg).detects
    samples = evaluation_sample_maker(cfg)

    def prepared(image: Image.Image) -> Tensor:
        return samples.for_prediction(image, detects)[0]

    if detects or samples.transforms:
        image = prepared(read_image(file) if file else scene(_PHOTO))
        return image, all(prepared(scene(size)).shape == image.shape for size in ((300, 200), (200, 500)))
    # With no transforms a classifier's images all had one size, which its weight file does not record.
    if file:
        return prepared(read_image(file)), True
    stated = getattr(trained.model, "input_shape", None)
    return prepared(scene(tuple(stated[-2:]) if stated else height_and_width(cfg.INPUT.SIZE))), bool(stated)


def _pytorch_results(network: Network, image: Tensor, file: Path | None) -> tuple[Case, list[Case]]:
    try:
        first, cases = example(network, image), list(checks(network, image))
    except (RuntimeError, AssertionError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"The model fails on {file or 'an image'} at {image.shape[2]}x{image.shape[1]} pixels. {_GIVE_AN_IMAGE} "
            f"PyTorch says: {_brief(error)}"
        ) from None
    if wrong := [
        name for name in ("logits", "boxes", "scores") if name in first.expected and first.expected[name].isnan().any()
    ]:
        raise UserError(f"The model's {wrong[0]} are NaN in PyTorch. Export the weights of a run that did not diverge.")
    return first, cases


def _checked_graph(network: Network, first: Case, cases: Sequence[Case]) -> onnx.ModelProto:
    """Its height and width are free if the cases have several."""
    sizes = {case.size for case in cases}
    try:
        model = traced(network, first, any_size=len(sizes) > 1)
        session = Session(model)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"The model cannot be exported. It has to be traceable, with operators that ONNX has. {_brief(error)}"
        ) from None
    try:
        results = [(case, session(case)) for case in cases]
        if network.threshold is not None:
            del session
            fix_threshold(model, network.threshold)
            results[0] = (cases[0], Session(model)(cases[0]))
        if network.detects:
            count = sum(compare_detections(network, *pair) for pair in results)
            agreement = f"{count:,} detections"
        else:
            agreement = f"logits within {max(compare_logits(*pair) for pair in results):.1e}"
    except Mismatch as error:
        raise UserError(
            f"The exported graph is not the model: {_brief(error)} A trace keeps the branch that it took and every "
            "Python number, such as len(x), int(x) or x.item(). Compute those with tensors, and with x.shape."
        ) from None
    if network.detects and not count:
        raise UserError(
            f"The export cannot be checked: the model gives no detections to compare, or only ties. {_GIVE_AN_IMAGE}"
        )
    where = f"{len(sizes)} sizes" if len(sizes) > 1 else f"{first.size[1]}x{first.size[0]} pixels, its only size"
    logger.info(f"onnxruntime gives PyTorch's {agreement}, on {len(cases)} inputs of {where}.")
    return model


def _brief(error: Exception) -> str:
    line = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."
