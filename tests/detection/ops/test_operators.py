"""The operators of fixed shape: under torch.compile, and how a GPU's run chooses between kernels and their fallback."""

import sys

import pytest
import torch

from framework.detection.ops import operators
from framework.detection.ops.mask_targets import mask_targets
from framework.detection.ops.nms import padded_nms
from framework.detection.ops.roi_align import roi_align
from tests import simulated_cuda
from tests.detection.ops.test_kernels import random_boxes, random_polygons
from tests.gpu.test_detector_syncs import count_syncs

NAMES = ("nms", "roi_align", "mask_targets")


def inputs(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    maps = [torch.randn(2, 3, 24 // stride, 40 // stride).to(device, dtype).requires_grad_() for stride in (4, 8)]
    others = random_boxes(9).round(), torch.rand(2, 10), torch.rand(2, 2, 24, 40).round().byte()
    return maps, *(each.to(device) for each in (*others, random_polygons(2, False)))


def all_three(maps, boxes, scores, masks, polygons, by_embedding_bag=False):
    rows = torch.arange(20, device=boxes.device)
    return (
        roi_align(maps, (4, 8), boxes, rows // 10, rows % 2, 7, 0, True, by_embedding_bag),
        padded_nms(boxes.view(2, 10, 4) + 60, scores, rows[:10] % 2, 2, 0.25, 12, scores > 0.1),
        mask_targets(boxes, rows // 10, rows % 3 - 1, [None, masks[1]], [polygons, None], 14),
        mask_targets(boxes, rows // 10, rows % 3 - 1, list(masks), None, 14),
    )


def results(function, maps, *arguments):
    outputs = function(maps, *arguments)
    return [*outputs, *torch.autograd.grad(outputs[0].square().sum(), maps)]


def assert_as_on_the_cpu(found):
    torch.testing.assert_close(found, results(all_three, *inputs()), atol=1e-4, rtol=1e-4, check_device=False)


@pytest.fixture
def unchecked():
    """No kernel has been checked, in this test or for the next."""
    caches = (operators._passes_check, operators._log_split)
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("by_embedding_bag", [False, True])
def test_they_compile_as_one_graph_with_eagers_values_and_gradients(by_embedding_bag):
    compiled = torch.compile(all_three, fullgraph=True, backend="aot_eager")
    assert_as_on_the_cpu(results(compiled, *inputs(), by_embedding_bag))


@pytest.mark.slow
@pytest.mark.skipif(bool(simulated_cuda.misfit()), reason="patches the Triton of one release of torch")
def test_with_their_kernels_they_compile_as_one_graph_that_can_be_captured(monkeypatch, unchecked):
    from tests.simulated_cuda.triton_interpreter import interpreting

    def uses_kernel(name, device):  # but for the kind of device. So the checks run while torch.compile traces
        return operators._decide(name, device, True)

    def backend(graph, examples):
        targets.extend(node.target for node in graph.graph.nodes if "detection" in str(node.target))
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    targets = []
    with monkeypatch.context() as patch, interpreting(large_blocks=True):
        for name in NAMES:
            patch.setattr(f"framework.detection.ops.{name}.uses_kernel", uses_kernel)
        found = results(torch.compile(all_three, fullgraph=True, backend=backend), *inputs())
    torch.compiler.reset()
    assert_as_on_the_cpu(found)
    assert {each.name().partition("::")[2] for each in targets} == {
        "suppress",
        "roi_align",
        "rasterise",
        "sample_masks",
    }
    assert not any(torch.Tag.cudagraph_unsafe in each.tags for each in targets)


def test_without_a_kernel_the_capture_is_split_and_the_log_says_so_once(monkeypatch, caplog, unchecked):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with caplog.at_level("INFO", operators.logger.name):
        assert not any(operators._decide(name, torch.device("cuda"), True) for name in NAMES * 2)
    assert caplog.text.count("CUDA graph is split") == len(caplog.records) == 3
    for name in (*NAMES, "roi_align_waiting_backward"):
        operator = getattr(torch.ops.framework_detection_ops, name if "waiting" in name else f"{name}_waiting")
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.cuda
def test_on_a_gpu_they_wait_only_for_their_checks_which_draw_no_random_numbers(caplog, unchecked):
    arguments, found = inputs("cuda"), []
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    assert count_syncs(lambda: results(all_three, *arguments)) > 0
    assert count_syncs(lambda: found.extend(results(all_three, *arguments))) == 0
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), before)
    assert not caplog.records
    assert_as_on_the_cpu(found)


@pytest.mark.cuda
@pytest.mark.parametrize("fault", ["no Triton", "wrong values"])
def test_a_kernel_that_fails_its_check_is_reported_and_not_used(monkeypatch, caplog, unchecked, fault):
    if fault == "no Triton":
        for name in [name for name in sys.modules if name.startswith("framework.detection.ops.kernels.")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.setattr("triton.JITFunction.run", lambda *arguments, **options: None)
    for _ in range(2):
        assert_as_on_the_cpu(results(all_three, *inputs("cuda")))
    assert len(caplog.records) == 3
    assert all(f"kernel for {name} failed its check on cuda:0" in caplog.text for name in NAMES)


@pytest.mark.cuda
def test_a_deterministic_run_uses_no_kernel(monkeypatch, unchecked):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not any(operators.uses_kernel(name, torch.device("cuda", 0)) for name in NAMES)
    assert operators._passes_check.cache_info().misses == 0


@pytest.mark.cuda
def test_in_a_recipes_width_and_precision_a_gpu_pools_as_the_cpu_does():
    torch.manual_seed(0)
    boxes, features = random_boxes(5), torch.randn(2, 256, 6, 10).bfloat16()

    def pooled(device, dtype):
        maps, rows = [features.to(device, dtype).requires_grad_()], torch.arange(len(boxes), device=device)
        values = roi_align(maps, [4], boxes.to(device), rows % 2, rows * 0, 7, 2, False)
        return [each.float().cpu() for each in (values, *torch.autograd.grad(values.sum(), maps))]

    torch.testing.assert_close(pooled("cuda", torch.bfloat16), pooled("cpu", torch.float32), atol=1e-2, rtol=1e-2)
