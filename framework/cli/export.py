"""Write a trained model as an ONNX file, once onnxruntime has given PyTorch's results with it."""

import argparse
from importlib.util import find_spec

from framework.cli.arguments import add_masked_values, add_plugins, add_weights, path_of
from framework.errors import UserError
from framework.io.files import atomic_write, has_mark, require_ours
from framework.runtime import log

_OWN_METADATA = rb"\n\tvisionrig\x12"  # that key, in protobuf


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    add_masked_values(parser)
    parser.add_argument("--output", required=True, metavar="FILE.onnx", help="replaced only if the export succeeds")
    add_plugins(parser, "the files that register the model, if it is not built in")
    parser.add_argument("--input", metavar="IMAGE", help="a real image to check with (default: generated ones)")


def run(args: argparse.Namespace) -> int:
    output, image = path_of(args, "output"), None if args.input is None else path_of(args, "input")
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UserError(f"--output is a file whose name ends in .onnx, such as model.onnx, and {output} is not.")
    if image and not image.is_file():
        raise UserError(f"--input is one image, and there is no file {image}.")
    require_ours(output, lambda file: has_mark(file, _OWN_METADATA), "Move it away, or give another --output.")
    if missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
        raise UserError(f"Exporting needs more packages: pip install {' '.join(missing)}")
    from framework.workbench.export.onnx_export import export
    from framework.workbench.trained import load_trained

    with log.to_console():
        content = export(load_trained(args.weights, args.plugins, "cpu", args.overrides, args.config), image)
        try:
            with atomic_write(output) as partial:
                partial.write_bytes(content)
        except OSError as error:
            raise UserError(f"--output: {output} cannot be written: {error.strerror}.") from None
        log.logger.info(f"The model is in {output} ({len(content) / 1e6:,.1f} MB)")
    return 0
