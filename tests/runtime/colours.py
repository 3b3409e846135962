"""A hand-built model of any size with every kind of output. It reads colours, so its right answers are plain to see.

It finds one box around all that is red, gives each pixel its strongest channel as its class, and takes red for depth.
"""

from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vit_deploy.artefact.manifest import Checksum, Manifest, read_manifest, write_manifest
from vit_deploy.artefact.outputs import Decoding
from vit_deploy.artefact.spec import (
    FREE,
    Architecture,
    BatchProfile,
    Origin,
    Outputs,
    Preprocessing,
    SizeRange,
    TensorSpec,
)
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import open_model

PATCH = 4
SIZES = SizeRange(smallest=(16, 16), largest=(96, 96), multiple=PATCH, most_pixels=96 * 64)
KINDS = {
    "logits": "classes",
    "embedding": "embedding",
    "tokens": "tokens",
    "mask": "segmentation",
    "depth": "depth",
    "found": "detr",
    "boxes": "raw",
}
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def scene(height, width):
    """Returns a blue picture with a red box off its centre, and that box's corners."""
    pixels = np.full((height, width, 3), BLUE, np.uint8)
    left, top, right, bottom = 5 * width // 16, 3 * height // 8, width // 2, 11 * height // 16
    pixels[top:bottom, left:right] = RED
    return pixels, (left, top, right, bottom)


def make_graph(input, outputs, channels):
    nodes, constants = [], []

    def node(operator, *inputs, output=None, **attributes):
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        output = output or f"{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, names, [output], name=f"node_{len(nodes)}", **attributes))
        return output

    def constant(value):
        constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(constants)}"))
        return constants[-1].name

    def floats(name):
        return node("Cast", name, to=TensorProto.FLOAT)

    levels = input.name
    if input.dtype == "uint8":
        levels = node("Transpose", node("Div", floats(levels), np.float32(255)), perm=[0, 3, 1, 2])
    node("ReduceMean", levels, [2, 3], output="embedding", keepdims=0)
    node("Mul", "embedding", np.float32(10), output="logits")
    node("AveragePool", levels, output="mask", kernel_shape=[PATCH] * 2, strides=[PATCH] * 2)
    node("Transpose", node("Reshape", "mask", [0, channels, -1]), output="tokens", perm=[0, 2, 1])
    node("Gather", "mask", 0, output="depth", axis=1)
    is_red, centres, sides = floats(node("Greater", node("Gather", levels, 0, axis=1), np.float32(0.5))), [], []
    for across in (1, 2):
        line = node("ReduceMax", is_red, [across], keepdims=0)
        start = node("Div", floats(node("ArgMax", line, axis=1)), floats(node("Shape", line, start=1)))
        sides.append(node("ReduceMean", line, [1]))
        centres.append(node("Add", start, node("Mul", sides[-1], np.float32(0.5))))
    node("Unsqueeze", node("Concat", *centres, *sides, axis=1), [1], output="boxes")
    any_red = node("Sub", node("ReduceMax", is_red, [1, 2]), np.float32(0.5))
    node("Mul", any_red, np.float32([2, -2]), output="found")  # a score of 0.88, or of 0.12

    def declared(tensor):
        shape = [
            "batch",
            *(f"{tensor.name}_{axis}" if side == FREE else side for axis, side in enumerate(tensor.shape)),
        ]
        return helper.make_tensor_value_info(
            tensor.name, helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)), shape
        )

    graph = helper.make_graph(nodes, "colours", [declared(input)], list(map(declared, outputs)), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def write_colours(folder, *, kinds=KINDS, floats=False, max_batch=8, **changes) -> Path:
    """Writes colours.onnx and its manifest, which has no self-check. `changes` are to its preprocessing."""
    channels = replace(_PLAIN, **changes).input_channels
    preprocessing = replace(_PLAIN, mean=(0.0,) * channels, std=(1.0,) * channels, **changes)
    size = (FREE, FREE) if preprocessing.sizes else preprocessing.size
    grid = size if preprocessing.sizes else (size[0] // PATCH, size[1] // PATCH)
    shapes = {
        "logits": (channels,),
        "embedding": (channels,),
        "tokens": (FREE if preprocessing.sizes else grid[0] * grid[1], channels),
        "mask": (channels, *grid),
        "depth": grid,
        "found": (1, 2),
        "boxes": (1, 4),
    }
    outputs = tuple(TensorSpec(name, "float32", shapes[name]) for name in kinds)
    input = TensorSpec("pixels", "uint8", (*size, 3))
    if floats or preprocessing.is_deep:
        input = TensorSpec("pixel_values", "float32", (channels, *size))
    path = Path(folder) / "colours.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(make_graph(input, outputs, channels), path)
    decodings = {"segmentation": Decoding(), "depth": Decoding(interpolation="bilinear")}
    decodings["detr"] = Decoding(paired="boxes")
    labels = {"mask": ("red", "green", "blue"), "found": ("red box",)} if channels == 3 else {}
    manifest = Manifest(
        written_by="tests",
        checksum=Checksum.of(path),
        source=Origin(model=None, family="vit", weight_hash="0" * 64),
        architecture=Architecture(
            image_size=preprocessing.size, patch_size=PATCH, width=channels, depth=1, heads=1, mlp_width=1
        ),
        preprocessing=preprocessing,
        input=input,
        output_tensors=outputs,
        outputs=Outputs(
            names=tuple(kinds),
            judged=tuple(kinds),
            pool="mean",
            kinds=dict(kinds),
            decodings={name: decodings[kind] for name, kind in kinds.items() if kind in decodings},
        ),
        batch=BatchProfile(opt=min(4, max_batch), max=max_batch),
        target="cpu",
        precision="fp32",
        multiply_adds=1,
        stock_multiply_adds=1,
        simplified=False,
        min_cosine=0.999,
        output_labels={name: names for name, names in labels.items() if kinds.get(name) == KINDS[name]},
    )
    write_manifest(path, manifest)
    return path


def with_self_check(path):
    """A plan is built only from a graph that has one."""
    manifest = read_manifest(path)
    sizes = [manifest.preprocessing.size] * len(PHOTOS) + [(16, 48)] if manifest.preprocessing.sizes else []
    with open_model(path, manifest, backend="cpu", threads=1) as model:
        cases = zip(cycle(PHOTOS), sizes or [None] * len(PHOTOS))
        answers = [model.run(model.preprocess(photo, size=size)) for photo, size in cases]
    write_manifest(path, replace(manifest, self_check=selfcheck.record_each(answers, 0.02, manifest.specs, sizes)))
    return path


_PLAIN = Preprocessing(size=(64, 64), resize_to=(64, 64), mean=(), std=())
