"""Small hand-built artefacts, so that the runtime can be tested without the exporter."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vit_deploy.artefact.manifest import Checksum, Manifest, Quantization, write_manifest
from vit_deploy.artefact.spec import Architecture, BatchProfile, Origin, Outputs, Preprocessing, TensorSpec
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import open_model

WIDTH = 24


def weights(size=(16, 16), classes=20, seed=0):
    """The two matrices of the network: embedding = tanh(normalised pixels @ first), logits = embedding @ second."""
    generator = np.random.default_rng(seed)
    inputs = size[0] * size[1] * 3
    first = generator.normal(size=(inputs, WIDTH)) / np.sqrt(inputs)
    return first.astype(np.float32), generator.normal(size=(WIDTH, classes)).astype(np.float32)


def expected_outputs(pixels, classes=20, seed=0):
    """What an artefact must answer for uint8 [n, height, width, 3], worked out by NumPy."""
    first, second = weights(pixels.shape[1:3], classes, seed)
    embedding = np.tanh((pixels.reshape(len(pixels), len(first)) / 127.5 - 1) @ first)
    return {"logits": embedding @ second, "embedding": embedding}


def random_pixels(count, size=(16, 16), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *size, 3), dtype=np.uint8)


def make_graph(*, size=(16, 16), classes=20, seed=0, precision="fp32", float_input=False, batch="batch"):
    """`classes=None` leaves the head out. INT8 and FP8 are explicit Q/DQ around FP16, as for TensorRT."""
    first, second = weights(size, classes or 1, seed)
    real = np.float32 if precision == "fp32" else np.float16
    nodes, constants = [], {"rows": np.array([-1, len(first)]), "half_range": np.float32(127.5), "one": np.float32(1)}

    def node(operator, *inputs, output=None, **attributes):
        output = output or f"{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], name=f"node_{len(nodes)}", **attributes))
        return output

    def rounded(name, largest):
        if precision not in ("int8", "fp8"):
            return name
        kind, top = (TensorProto.INT8, 127) if precision == "int8" else (TensorProto.FLOAT8E4M3FN, 448)
        constants[f"{name}_scale"] = real(largest / top)
        constants[f"{name}_zero"] = np.zeros((), helper.tensor_dtype_to_np_dtype(kind))
        settings = f"{name}_scale", f"{name}_zero"
        return node("DequantizeLinear", node("QuantizeLinear", name, *settings), *settings)

    if float_input:
        source = helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, [batch, 3, *size])
        values = node("Transpose", "pixel_values", perm=[0, 2, 3, 1])
    else:
        source = helper.make_tensor_value_info("pixels", TensorProto.UINT8, [batch, *size, 3])
        values = node("Sub", node("Div", node("Cast", "pixels", to=TensorProto.FLOAT), "half_range"), "one")
    values = node("Cast", node("Reshape", values, "rows"), to=helper.np_dtype_to_tensor_dtype(np.dtype(real)))
    constants |= {"first": first.astype(real), "second": second.astype(real)}
    hidden = node("Tanh", node("MatMul", rounded(values, 1), rounded("first", np.abs(first).max())))
    widths = {"embedding": WIDTH}
    node("Cast", hidden, output="embedding", to=TensorProto.FLOAT)
    if classes:
        widths = {"logits": classes, **widths}
        node("Cast", node("MatMul", hidden, "second"), output="logits", to=TensorProto.FLOAT)
    used = {name for each in nodes for name in each.input}
    graph = helper.make_graph(
        nodes,
        "tiny",
        [source],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, width]) for name, width in widths.items()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def write_artefact(
    folder,
    *,
    name="vit",
    size=(16, 16),
    classes=20,
    labels=None,
    max_batch=8,
    opt_batch=4,
    seed=0,
    precision="fp32",
    target="cpu",
    float_input=False,
    external_data=False,
) -> Path:
    """Write a valid, self-checking NAME.onnx with its manifest. Its answers are `expected_outputs`."""
    path = Path(folder) / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    graph = make_graph(size=size, classes=classes, seed=seed, precision=precision, float_input=float_input)
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)
    onnx.save(graph, path, save_as_external_data=external_data, location=data.name)
    outputs = tuple(
        TensorSpec(out.name, "float32", (out.type.tensor_type.shape.dim[1].dim_value,)) for out in graph.graph.output
    )
    names = tuple(output.name for output in outputs)
    quantization = Quantization(calibration_images=0, held_out_images=0, quantized_share=1.0, kept_float=())
    manifest = Manifest(
        written_by="tests",
        checksum=Checksum.of(path),
        external_data={data.name: Checksum.of(data)} if external_data else {},
        source=Origin(model=None, family="vit", weight_hash=f"{seed:064x}"),
        architecture=Architecture(
            image_size=size, patch_size=8, width=WIDTH, depth=1, heads=1, mlp_width=WIDTH, classes=classes
        ),
        preprocessing=Preprocessing(size=size, resize_to=size, mean=(0.5,) * 3, std=(0.5,) * 3),
        input=TensorSpec("pixel_values", "float32", (3, *size))
        if float_input
        else TensorSpec("pixels", "uint8", (*size, 3)),
        output_tensors=outputs,
        outputs=Outputs(names=names, judged=names[:1], pool="cls"),
        batch=BatchProfile(opt=min(opt_batch, max_batch), max=max_batch),
        target=target,
        precision=precision,
        quantization=quantization if precision in ("int8", "fp8") else None,
        multiply_adds=size[0] * size[1] * 3 * WIDTH,
        stock_multiply_adds=size[0] * size[1] * 3 * WIDTH,
        simplified=False,
        min_cosine=0.999,
        labels=tuple(labels if labels is not None else (f"class {index}" for index in range(classes or 0))),
    )
    with open_model(path, manifest, backend="cpu", threads=1) as model:
        write_manifest(path, replace(manifest, self_check=selfcheck.record(model.run(model.preprocess(PHOTOS)), 0.02)))
    return path
