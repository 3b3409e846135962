"""Measures how large each tensor gets on real images."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vit_deploy.graph.accumulation import as_fused, attention_softmaxes
from vit_deploy.graph.storage import Scratch, largest_magnitude
from vit_deploy.graph.trace import layer_of


def measure_ranges(model: ir.Model, batches: Iterable[NDArray[Any]], scratch: Scratch) -> dict[str, float]:
    """For each layer, the largest magnitude among the tensors and weights that it reads or writes."""
    probed = model.clone()
    graph = probed.graph
    as_fused(probed, attention_softmaxes(probed, ir.DataType.FLOAT), in_fp16=False)
    nodes = list(graph)
    tensors = [value for node in graph for value in node.outputs if value.dtype == ir.DataType.FLOAT]
    tensors = [value for value in tensors if not _is_dequantized_weight(value)]
    peaks = []
    for value in tensors:
        producer = value.producer()
        assert producer is not None
        magnitude = ir.node("Abs", [value])
        peak = ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0})
        graph.insert_after(producer, [magnitude, peak])
        peak.outputs[0].name, peak.outputs[0].dtype = f"{value.name}.peak", ir.DataType.FLOAT
        peaks.append(peak.outputs[0])
    graph.outputs.clear()
    graph.outputs.extend(peaks)

    largest = np.zeros(len(tensors))
    for outputs in map(scratch.open(probed), batches):
        largest = np.maximum(largest, np.nan_to_num([peak.max() for peak in outputs.values()], nan=np.inf))
    by_name = {value.name: float(peak) for value, peak in zip(tensors, largest, strict=True)}
    by_name |= {n: largest_magnitude(v) for n, v in model.graph.initializers.items() if v.dtype == ir.DataType.FLOAT}

    ranges: dict[str, float] = {}
    for node in nodes:
        touched = [by_name.get(value.name, 0.0) for value in (*node.inputs, *node.outputs) if value is not None]
        ranges[layer_of(node)] = max(ranges.get(layer_of(node), 0.0), *touched)
    return ranges


def _is_dequantized_weight(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and all(source is not None and source.is_initializer() for source in producer.inputs)
