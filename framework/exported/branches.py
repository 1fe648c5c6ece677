"""Removes the `If` that torchvision's `batched_nms` leaves in a graph."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto


def inline_nms_branches(graph: "GraphProto") -> None:
    """Replaces each `If` that skips NMS on an empty input by its other branch, in place.

    NMS needs no such guard. From the empty branch OpenVINO returns a row of uninitialised memory.
    """
    from onnx import helper

    nodes: list[NodeProto] = []
    for node in graph.node:
        branches = [each.g for each in node.attribute] if node.op_type == "If" else []
        working = [each for each in branches if "NonMaxSuppression" in _operators(each)]
        if len(working) != 1 or not any(_operators(each) <= {"Constant", "ConstantOfShape"} for each in branches):
            nodes.append(node)
            continue
        nodes += working[0].node
        graph.initializer.extend(working[0].initializer)
        for inner, outer in zip(working[0].output, node.output, strict=True):
            nodes.append(helper.make_node("Identity", [inner.name], [outer]))
    del graph.node[:]
    graph.node.extend(nodes)


def all_nodes(nodes: Iterable["NodeProto"]) -> Iterator["NodeProto"]:
    """Yields the nodes, and those in their branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def _operators(graph: "GraphProto") -> set[str]:
    return {node.op_type for node in all_nodes(graph.node)}
