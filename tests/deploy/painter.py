"""A hand-made model whose answers can be read off an image's colours."""

from dataclasses import replace

import numpy as np
import onnx

from tests.artefacts import write_artefact
from vit_deploy.artefact.manifest import Checksum, read_manifest, write_manifest
from vit_deploy.artefact.outputs import Decoding
from vit_deploy.artefact.spec import FREE, Preprocessing, SizeRange, TensorSpec
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import open_model

COLOURS = ("red", "=green", "blue")
BOXES = np.array([[0.125, 0.25, 0.625, 0.75], [0.5, 0, 1, 0.5], [0, 0, 0.25, 0.25]])  # of each colour, as shares

# A colour's box scores sigmoid((its brightest value - 128) / 32). A pixel's class is its brightest colour, its depth
# is its red, and the features are the channels' means.
_NODES = {
    "logits": """peaks = ReduceMax <axes = [2, 3], keepdims = 0> (planes)
        centred = Sub (peaks, middle)
        column = Unsqueeze (centred, last)
        own = Mul (column, diagonal)
        logits = Add (own, others)""",
    "boxes": "none = Mul (own, zero)\n flat = ReduceMax <axes = [2]> (none)\n boxes = Add (flat, places)",
    "mask": "mask = Identity (planes)",
    "depth": "depth = Gather <axis = 1> (planes, first)",
    "features": "features = ReduceMean <axes = [2, 3], keepdims = 0> (planes)",
    "tokens": "tokens = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (planes)",
}
_KINDS = {"logits": "detr-sigmoid", "boxes": "raw", "mask": "segmentation", "features": "embedding"}
_DECODINGS = {"logits": Decoding(paired="boxes"), "mask": Decoding(), "depth": Decoding(interpolation="bilinear")}


def painted(height, width, red=250, green=170):
    """Red on the left and green on the right. By default their boxes score 0.978 and 0.788."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[:, : width // 2, 0], pixels[:, width // 2 :, 1] = red, green
    return pixels


def write_painter(folder, *names, crop=False, bands=None):
    """It takes sides of 8 to 64, or with `crop` the central 16x16. With `bands`, it takes so many of 12 bits."""
    path, channels, side = write_artefact(folder, classes=None), bands or 3, 16 if crop else FREE
    sides = (side, side)
    shapes = {"logits": (3, 3), "boxes": (3, 4), "mask": (3, *sides), "depth": sides, "features": (channels,)}
    shapes["tokens"] = (3, FREE, FREE)
    outputs = tuple(TensorSpec(name, "float32", shapes[name]) for name in names)
    input = (
        TensorSpec("pixel_values", "float32", (bands, *sides)) if bands else TensorSpec("pixels", "uint8", (*sides, 3))
    )
    manifest = read_manifest(path)
    onnx.save(_graph(input, outputs), path)
    manifest = replace(
        manifest,
        checksum=Checksum.of(path),
        preprocessing=Preprocessing(
            size=(16, 16),
            resize_to=(16, 16),
            keep_aspect=crop,
            mean=(0,) * channels,
            std=(1,) * channels,
            channels=channels,
            range=(0, 4095) if bands else None,
            sizes=None if crop else SizeRange(smallest=(8, 8), largest=(64, 64)),
        ),
        input=input,
        output_tensors=outputs,
        outputs=replace(
            manifest.outputs,
            names=names,
            judged=names,
            kinds={name: _KINDS.get(name, name) for name in names},
            decodings={name: _DECODINGS[name] for name in names if name in _DECODINGS},
        ),
        labels=COLOURS if "logits" in names else (),
        output_labels={"mask": COLOURS} if "mask" in names else {},
        self_check=None,
    )
    with open_model(path, manifest, backend="cpu", threads=1) as model:
        rows = [model.run(model.preprocess(photo, size=(16, 16))) for photo in PHOTOS]
    self_check = selfcheck.record_each(rows, 0.02, manifest.specs, [] if crop else [(16, 16)] * len(rows))
    write_manifest(path, replace(manifest, self_check=self_check))
    return path


def _graph(input, outputs):
    def declared(tensor):
        sides = [
            "n",
            *(f"{tensor.name}{axis}" if side == FREE else str(side) for axis, side in enumerate(tensor.shape)),
        ]
        return f"{tensor.dtype.removesuffix('32')}[{', '.join(sides)}] {tensor.name}"

    def listed(values):
        return "{" + ", ".join(map(str, values.ravel().tolist())) + "}"

    places = np.hstack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2]])
    planes = "values = Cast <to = 1> (pixels)\n planes = Transpose <perm = [0, 3, 1, 2]> (values)"
    nodes = [planes if input.dtype == "uint8" else "planes = Identity (pixel_values)"]
    nodes += [_NODES[output.name] for output in outputs]
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 17]>
        painter ({declared(input)}) => ({", ".join(map(declared, outputs))})
        <int64 first = {{0}}, int64[1] last = {{2}}, float middle = {{128}}, float zero = {{0}},
         float[3, 3] diagonal = {listed(np.eye(3) / 32)}, float[3, 3] others = {listed(20 * np.eye(3) - 20)},
         float[3, 4] places = {listed(places)}>
        {{ {" ".join(nodes)} }}""")
