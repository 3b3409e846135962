"""The same model by other tools. Each function writes its ONNX file once and returns the path."""

import copy
import json
import math
import os
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx

from vit_deploy.images import find_images
from vit_deploy.runtime.backends import ort
from vit_deploy.runtime.backends.openvino import require_openvino
from vit_deploy.system.cpus import available_cpus, has_vnni
from vit_deploy.system.files import publish, sha256_of, staging

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # NNCF reads it too
_IN_A_RESNET = ("Conv", "Relu", "Add", "MaxPool")


def _once(path, write):
    if not path.exists():
        with staging(path) as folder:
            write(folder / path.name)
            publish([*folder.glob(f"{path.name}.data"), folder / path.name], path.parent)
    return path


def stock(study, *, half=False):
    """The Hugging Face model through torch.onnx.export, with its defaults."""

    def write(path):
        import torch

        model, example = study.original, torch.from_numpy(study.pixel_values(study.files[:2]))
        if half:
            model, example = copy.deepcopy(model).half(), example.half()
        batch = {0: torch.export.Dim("batch")}
        names = {"input_names": ["pixel_values"], "output_names": ["output"]}
        torch.onnx.export(model, (example,), path, dynamic_shapes=(batch,), external_data=False, verbose=False, **names)

    return _once(study.work / f"stock{'-fp16' if half else ''}.onnx", write)


def dynamic(study):
    def write(path):
        from onnxruntime.quantization import quantize_dynamic

        graph = onnx.load(stock(study))
        del graph.graph.value_info[:]  # the quantizer transposes a weight and then trips over its recorded shape
        quantize_dynamic(graph, path)

    return _once(study.work / "dynamic.onnx", write)


def static(study, *, linears=True, convolutions=False):
    """ONNX Runtime's static quantizer. The linear layers alone are its most accurate setting for a ViT."""

    def write(path):
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            files = iter(find_images([study.calibration])[:32])

            def get_next(self):
                return (file := next(self.files, None)) and {"pixel_values": study.pixel_values([file])}

        source = _with_norms_folded(study) if convolutions else stock(study)
        graph = onnx.load(source)
        nodes = [node.name for node, _, _ in _linears(source) if linears]
        if convolutions:  # and what lies between them, or it would go back to float after each
            last = max(index for index, node in enumerate(graph.graph.node) if node.op_type == "Conv")
            nodes += [node.name for node in graph.graph.node[: last + 1] if node.op_type in _IN_A_RESNET]
        del graph.graph.value_info[:]
        settings = {
            "per_channel": True,
            "activation_type": quantization.QuantType.QUInt8,
            "reduce_range": not has_vnni(),
        }
        unrounded = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
        quantization.quantize_static(
            graph, path, Reader(), nodes_to_quantize=nodes, extra_options=unrounded, **settings
        )

    return _once(study.work / f"static{'-linears' * linears}{'-convolutions' * convolutions}.onnx", write)


def _with_norms_folded(study):
    """ONNX Runtime's own step ahead of quantizing."""

    def write(path):
        from onnxruntime.quantization import quant_pre_process

        quant_pre_process(stock(study), path, skip_symbolic_shape=True)

    return _once(study.work / "folded.onnx", write)


def nncf(study):
    """On OpenVINO's own model, where NNCF gives its fastest result."""
    path = study.work / "nncf.xml"
    if not path.exists():
        import nncf

        openvino = require_openvino()
        files = find_images([study.calibration])
        data = nncf.Dataset(files, lambda file: {"pixel_values": study.pixel_values([file])})
        model, kind = openvino.Core().read_model(stock(study)), nncf.ModelType.TRANSFORMER
        quantized = nncf.quantize(model, data, model_type=kind, subset_size=len(files))
        openvino.save_model(quantized, path, compress_to_fp16=False)
    return path


def modelopt(study, python, *, tuned):
    """ModelOpt pins another onnx, so it runs in an environment of its own, which is made if `python` is None."""

    def write(path):
        data = path.with_suffix(".npy")
        np.save(data, study.pixel_values(find_images([study.calibration])))
        command = [python or _modelopt_environment(study.work.parent), "-m", "modelopt.onnx.quantization"]
        command += [
            "--onnx_path",
            stock(study).resolve(),
            "--output_path",
            path.resolve(),
            "--calibration_data_path",
            data.resolve(),
        ]
        command += ["--calibration_eps", "cpu", "--calibration_shapes", "pixel_values:1x3x224x224"]
        if tuned:
            linears = [f"^{node.name}$" for node, _, _ in _linears(stock(study))]
            command += [
                "--calibration_method",
                "max",
                "--op_types_to_quantize",
                "MatMul",
                "--nodes_to_quantize",
                *linears,
            ]
        subprocess.run(command, check=True, cwd=path.parent, stdout=sys.stderr)

    return _once(study.work / f"modelopt-{'tuned' if tuned else 'default'}.onnx", write)


def _modelopt_environment(work):
    python = (work / "modelopt-env").resolve() / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "nvidia-modelopt[onnx]==0.49.0"], check=True)
    return python


def on_onnxruntime(path: Path, *, as_written=False):
    """With the session options of our own runtime, so that only the graphs differ."""
    session = ort.session(path, fuse_qdq=not as_written)
    return lambda values: session.run(None, {"pixel_values": values})[0]


def on_openvino(path: Path):
    """Compiles for each batch size as it comes, since static shapes are OpenVINO's fastest setting."""
    core = require_openvino().Core()

    @lru_cache(maxsize=1)
    def request(shape):
        model = core.read_model(path)
        model.reshape(list(shape))
        settings = {"PERFORMANCE_HINT": "LATENCY"}  # its own choice of precision, which with AMX is BF16
        return core.compile_model(model, "CPU", settings).create_infer_request()

    return lambda values: request(values.shape).infer([values])[0]


def on_openvino_streams(path: Path):
    """Shares a batch among one stream for each core, which is OpenVINO's setting for throughput."""
    openvino = require_openvino()

    @lru_cache(maxsize=1)
    def requests(streams, shape):
        core = openvino.Core()
        model = core.read_model(path)
        model.reshape(list(shape))
        compiled = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": streams})
        return [compiled.create_infer_request() for _ in range(streams)]

    def run(values):
        shares = np.split(values, math.gcd(len(values), available_cpus()))
        running = requests(len(shares), shares[0].shape)
        for request, share in zip(running, shares, strict=True):
            request.start_async([share])
        for request in running:
            request.wait()
        return np.concatenate([request.get_output_tensor(0).data for request in running])

    return run


def answers(study, path, runner, **options):
    def opener():
        run = runner(path, **options)
        return lambda files: run(study.pixel_values(files))

    return study.answers("-".join([sha256_of(path)[:12], runner.__name__, *options]), opener)


def plain_script(study, path, runner, files):
    """What a user would write around a peer: transformers' processor, batches of eight, and a line for each image."""
    run = runner(path)
    with (study.work / "rows.jsonl").open("w") as table:
        for start in range(0, len(files), 8):
            batch = files[start : start + 8]
            for file, logits in zip(batch, run(study.pixel_values(batch)), strict=True):
                print(json.dumps({"path": str(file), "top": np.argsort(-logits)[:5].tolist()}), file=table)


def quantized_share(path):
    """Of the blocks' linear layers' multiply-adds, in a graph where every such layer sees every token."""
    linears = list(_linears(path))
    return sum(size for _, size, quantized in linears if quantized) / sum(size for _, size, _ in linears)


def _linears(path):
    """Each matrix product with a weight, the weight's size, and whether both sides are quantized."""
    graph = onnx.load(path).graph
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in graph.initializer}
    producers = {output: node for node in graph.node for output in node.output}

    def behind_casts(name):
        passed = []
        while name in producers and producers[name].op_type in ("Cast", "QuantizeLinear", "DequantizeLinear"):
            passed.append(producers[name].op_type)
            name = producers[name].input[0]
        return name, "DequantizeLinear" in passed

    for node in graph.node:
        if node.op_type == "MatMul":
            (_, input_quantized), (weight, weight_quantized) = map(behind_casts, node.input[:2])
            if weight in sizes:
                yield node, sizes[weight], input_quantized and weight_quantized
