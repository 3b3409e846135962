"""Where a graph's time goes on the CPU, by operator, and how far it is from this machine's matrix rate.

    python -m benchmarks.operators --engine vit.onnx

The matrix rate is that of ONNX Runtime's own kernel on large products with nothing else to do, timed in turns.
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.study import table
from vit_deploy.artefact.layer_names import LINEARS
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.images import read_batch, to_model_input
from vit_deploy.measure.timing import interleave, wall_ms
from vit_deploy.network.work import layer_work
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime.backends import ort

ROWS, INPUTS, OUTPUTS, REPEATS = 768, 1536, 1536, 6


def matrix_products(int8):
    random = np.random.default_rng(0)
    kinds = (
        (np.uint8, np.int8, TensorProto.UINT8, TensorProto.INT32)
        if int8
        else (np.float32,) * 2 + (TensorProto.FLOAT,) * 2
    )
    x = random.integers(0, 256, (ROWS, INPUTS)).astype(kinds[0])
    weights = [
        numpy_helper.from_array(random.integers(-64, 64, (INPUTS, OUTPUTS)).astype(kinds[1]), f"w{i}")
        for i in range(REPEATS)
    ]
    nodes = [helper.make_node("MatMulInteger" if int8 else "MatMul", ["x", w.name], [f"y{w.name}"]) for w in weights]
    inputs = [helper.make_tensor_value_info("x", kinds[2], x.shape)]
    outputs = [helper.make_tensor_value_info(node.output[0], kinds[3], None) for node in nodes]
    graph = helper.make_graph(nodes, "products", inputs, outputs, weights)
    session = ort.session(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10).SerializeToString()
    )
    return lambda: session.run(None, {"x": x})


def time_by_operator(engine, manifest, feed, runs):
    options = ort.session_options(threads=None, fuse_qdq=manifest.quantized_for_cpu)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = ort.open_session(engine, options, ["CPUExecutionProvider"])
        for _ in range(runs):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
    durations = defaultdict(list)
    for event in events:
        if event.get("cat") == "Node":
            durations[event["name"], event["args"]["op_name"]].append(event["dur"] / 1000)
    totals = Counter()
    for (node, operator), found in durations.items():
        totals["token merging (all its operators)" if ".merge" in node else operator] += median(found)
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=30)
    options = parser.parse_args()
    manifest = read_manifest(options.engine)
    pixels = read_batch(PHOTOS[:1], manifest.preprocessing)
    feed = {manifest.input.name: to_model_input(pixels, manifest.preprocessing, manifest.input)}
    totals = time_by_operator(options.engine, manifest, feed, options.runs)
    print(
        table(
            ("Operator", "ms", "Share"),
            [(name, f"{ms:.1f}", f"{ms / totals.total():.1%}") for name, ms in totals.most_common(10)],
        )
    )

    session = ort.session(options.engine, fuse_qdq=manifest.quantized_for_cpu)
    runs = {"graph": lambda: session.run(None, feed), "int8": matrix_products(True), "fp32": matrix_products(False)}
    timed = interleave({name: wall_ms(run) for name, run in runs.items()}, "Timing", rounds=options.runs, least_runs=1)
    ms = {name: np.array([median(samples) for samples in found]) for name, found in timed.items()}
    rates = {kind: ROWS * INPUTS * OUTPUTS * REPEATS / ms[kind] for kind in ("int8", "fp32")}
    work = layer_work(manifest.architecture, manifest.outputs, manifest.merge_schedule)
    in_int8 = sum(
        n for layer, n in work.items() if layer.endswith(LINEARS) and manifest.layer_precisions[layer] == "int8"
    )
    ideal = in_int8 / rates["int8"] + (sum(work.values()) - in_int8) / rates["fp32"]
    print(
        "\nMatrix rate, G multiply-adds a second:", ", ".join(f"{k} {np.median(r) / 1e6:.0f}" for k, r in rates.items())
    )
    print(f"The graph takes {np.median(ms['graph']):.1f} ms: {np.median(ideal / ms['graph']):.0%} of that rate.")


if __name__ == "__main__":
    main()
