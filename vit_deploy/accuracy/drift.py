"""Where a graph starts to drift from the reference, and how the drift grows from block to block."""

import numpy as np
import onnx_ir as ir
import torch

from vit_deploy import progress
from vit_deploy.accuracy.check import AccuracyCheck, chunks
from vit_deploy.artefact.layer_names import RESIDUAL, block_and_part
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.metrics import BlockDrift, cosines, relative_errors
from vit_deploy.graph.narrow import with_rounding
from vit_deploy.graph.storage import Scratch
from vit_deploy.graph.trace import layer_of

IMAGES = 32


def measure_drift(
    graph: ir.Model, manifest: Manifest, scratch: Scratch, check: AccuracyCheck
) -> tuple[BlockDrift, ...]:
    probed = graph.clone()
    ends = {}
    for node in probed.graph:
        block, part = block_and_part(layer_of(node))
        if node.op_type == "Add" and part == RESIDUAL:
            ends[block] = node.outputs[0]
    probed.graph.outputs.clear()
    for index, value in ends.items():
        cast = ir.node("Cast", [value], {"to": ir.DataType.FLOAT})
        probed.graph.append(cast)
        if value.shape and isinstance(value.shape[0], int):  # tokens first, as for TensorRT
            probed.graph.append(cast := ir.node("Transpose", cast.outputs, {"perm": [1, 0, 2]}))
        cast.outputs[0].name, cast.outputs[0].dtype = f"blocks.{index}", ir.DataType.FLOAT
        probed.graph.outputs.append(cast.outputs[0])
    run = scratch.open(with_rounding(probed, manifest.float_type), quantized_for_cpu=manifest.quantized_for_cpu)

    found: dict[int, list[np.ndarray]] = {index: [] for index in ends}
    compared = {}
    for rows in progress.track(chunks(check.spread(IMAGES), check.batch_size), "Comparing block by block"):
        pixels = check.pixels(rows)
        taps: list[torch.Tensor] = []
        check.reference(pixels, taps)
        tapped = run(check.model_input(pixels))
        for index in ends:
            actual, expected = tapped[f"blocks.{index}"] * manifest.stream_scale, taps[index].cpu().numpy()
            if actual.shape == expected.shape:
                compared[index] = "all tokens"
            elif manifest.architecture.class_token:  # the others were merged, or not computed
                compared[index], actual, expected = "class token", actual[:, :1], expected[:, :1]
            else:
                compared[index], actual, expected = "unweighted mean of the tokens", actual.mean(1), expected.mean(1)
            actual, expected = (tokens.reshape(-1, tokens.shape[-1]) for tokens in (actual, expected))
            found[index].append(np.stack([cosines(actual, expected), relative_errors(actual, expected)]))
    return tuple(
        BlockDrift(f"blocks.{index}", compared[index], *map(float, np.concatenate(parts, axis=1).mean(1)))
        for index, parts in found.items()
    )
