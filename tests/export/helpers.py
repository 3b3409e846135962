from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import vit_deploy
from vit_deploy.photos import PHOTOS
from vit_deploy.sources.pixels import normalise

HAS_RTX = find_spec("tensorrt_rtx") is not None
needs_rtx = pytest.mark.skipif(not HAS_RTX, reason="TensorRT-RTX is not installed")
COMPILED = "rtx" if HAS_RTX else "cpu"  # where TensorRT-RTX is installed, the real compiler sees the graph too


def write_photos(folder, count, seed=0):
    """Distinct real photographs: random crops of the built-in ones."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    for index in range(count):
        with Image.open(PHOTOS[index % len(PHOTOS)]) as photo:
            width, height = random.integers(90, 220, 2)
            left, top = random.integers(photo.width - width), random.integers(photo.height - height)
            photo.crop((left, top, left + width, top + height)).save(folder / f"photo{index:03}.png")
    return folder


def export(source, folder, **options):
    return vit_deploy.export(**source.load_args, out=folder / "vit", **{"max_batch": 4, "target": COMPILED} | options)


def answers(graph, source, images, token_block=None):
    """The graph's outputs and the source library's, on the same pixels."""
    with vit_deploy.load(graph, backend="cpu") as model:
        batch = model.preprocess(images)
        values = torch.from_numpy(batch)
        if batch.dtype == np.uint8:
            values = normalise(values, model.manifest.preprocessing)
        expected = source.expected(values, token_block)
        return model.run(batch), {name: value.numpy() for name, value in expected.items()}


def cosines(a, b):
    return torch.cosine_similarity(*(torch.from_numpy(x).double().flatten(1) for x in (a, b))).numpy()


def nodes(graph, op_type=None):
    return [node for node in onnx.load(graph).graph.node if op_type in (None, node.op_type)]


def layers(graph, op_type):
    return [node.name.partition("/")[0] for node in nodes(graph, op_type)]


def in_true_fp16(graph, batch):
    """onnx's own evaluator computes in NumPy's float16, so it rounds and overflows."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(str(graph))
    with np.errstate(all="ignore"):
        values = evaluator.run(None, {evaluator.input_names[0]: batch})
    return dict(zip(evaluator.output_names, values, strict=True))


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}
