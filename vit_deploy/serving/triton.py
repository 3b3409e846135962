"""A model repository for Triton Inference Server."""

import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest, manifest_path, read_manifest, write_manifest
from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.artefact.targets import TARGETS, TENSORRT
from vit_deploy.errors import BadInput, writing
from vit_deploy.system.files import StrPath, protect_inputs, staging

_HEADER = "# Written by vit-deploy."
_SMALL_BATCH = 8  # up to here, launching the kernels takes about as long as running them
_TYPES = {"uint8": "TYPE_UINT8", "float16": "TYPE_FP16", "float32": "TYPE_FP32"}


@dataclass(frozen=True, kw_only=True)
class TritonModel:
    repository: Path
    name: str
    platform: str
    max_batch: int
    tensorrt_version: str | None  # that the server must have, for a plan


def write_repository(engine: StrPath, out: StrPath) -> TritonModel:
    """Add the artefact to the repository `out`, as a model named after its file. Other models there are kept."""
    engine, out = Path(engine), Path(out)
    manifest = read_manifest(engine)
    if manifest.plan and manifest.plan.library != TENSORRT.name:
        graph = engine.with_name(manifest.plan.graph_file)
        raise BadInput(
            f"{engine} is a {TARGETS[manifest.plan.library].title} plan, which Triton cannot load.\n"
            f"Pass {graph}, or build a plan for Triton's TensorRT with: "
            f"vit-deploy build --onnx {graph} --target tensorrt"
        )
    if not manifest.plan and not manifest.float_type.runs_on_cpu:
        raise BadInput(
            f"{engine} is a {manifest.float_type.precision.upper()} graph, which Triton's ONNX Runtime cannot run.\n"
            f"Export it with `precision='fp16'`, or build a plan: vit-deploy build --onnx {engine} --target tensorrt"
        )
    if _quantized_for_tensorrt(manifest):
        progress.note("ONNX Runtime only simulates this graph's quantization. For its speed, serve a TensorRT plan.")
    if manifest.quantized_for_cpu and manifest.has_full_8_bit_weights:
        progress.note("Serve this graph only on CPUs with VNNI: on other x86, Triton would overflow its 8-bit sums.")
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", engine.stem).strip("._") or "vit"  # it goes into URLs
    folder = out / name
    protect_inputs([engine, manifest_path(engine), *map(engine.with_name, manifest.external_data)], [folder])
    with writing(folder):
        _check_replaceable(folder)
    with staging(folder) as scratch, writing(folder):
        _write_model(scratch / "new", name, engine, manifest)
        _swap(scratch / "new", folder, scratch / "earlier")
    return TritonModel(
        repository=out,
        name=name,
        platform=_platform(manifest),
        max_batch=manifest.batch.max,
        tensorrt_version=manifest.plan.version if manifest.plan else None,
    )


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    config = folder / "config.pbtxt"
    ours = config.is_file() and config.read_bytes().startswith(_HEADER.encode())
    if not ours or {entry.name for entry in folder.iterdir()} - {"config.pbtxt", "labels.txt", "1"}:
        raise BadInput(f"{folder} holds files that vit-deploy did not write.\nMove it, or choose another `out`.")


def _write_model(folder: Path, name: str, engine: Path, manifest: Manifest) -> None:
    model_file = folder / "1" / ("model.plan" if manifest.plan else "model.onnx")
    if manifest.external_data:
        model_file /= "model.onnx"  # Triton's layout for a graph of several files
    model_file.parent.mkdir(parents=True)
    shutil.copyfile(engine, model_file)
    for weights in manifest.external_data:
        shutil.copyfile(engine.with_name(weights), model_file.with_name(weights))
    # Clients need its preprocessing, and `verify` works on the copy. Triton gets the image tower alone.
    write_manifest(model_file, replace(manifest, text=None, text_files={}))
    if _has_labels(manifest):
        # Triton finds a label by its line number, so a label must not span lines.
        lines = "".join(" ".join(label.splitlines()) + "\n" for label in manifest.labels)
        (folder / "labels.txt").write_bytes(lines.encode())
    (folder / "config.pbtxt").write_bytes(_config(name, manifest).encode())


def _swap(new: Path, folder: Path, earlier: Path) -> None:
    try:
        if folder.exists():
            folder.rename(earlier)
        new.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)


def _config(name: str, manifest: Manifest) -> str:
    labelled = "logits" if _has_labels(manifest) else None
    # On a GPU, a second instance copies while the first computes. On a CPU, one instance uses every core.
    instances = "kind: KIND_GPU count: 2" if TARGETS[manifest.target].on_gpu else "kind: KIND_CPU count: 1"
    lines = [
        f"{_HEADER} Running `vit-deploy triton` again replaces this folder.",
        f'name: "{name}"',
        f'platform: "{_platform(manifest)}"',
        f"max_batch_size: {manifest.batch.max}",
        _tensor("input", manifest.input, labelled=False),
        *(_tensor("output", output, labelled=output.name == labelled) for output in manifest.output_tensors),
        "dynamic_batching { max_queue_delay_microseconds: 100 }",
        f"instance_group {{ {instances} }}",
    ]
    if _quantized_for_tensorrt(manifest):
        lines.append("optimization { graph { level: 2 } }  # no rewrites: Q/DQ runs as it was verified")
    if manifest.plan:
        lines += ["optimization { cuda {", "  graphs: true", *_graph_specs(manifest), "} }"]
    return "\n".join(lines) + "\n"


def _graph_specs(manifest: Manifest) -> list[str]:
    """With dynamic batching, Triton would capture only batch 1 and the maximum."""
    batch, pixels = manifest.batch, manifest.input
    sizes = sorted({*range(1, min(_SMALL_BATCH, batch.max) + 1), batch.opt, batch.max})
    shape = f'input {{ key: "{pixels.name}" value {{ dim: {list(pixels.shape)} }} }}'
    return [f"  graph_spec {{ batch_size: {size} {shape} }}" for size in sizes]


def _tensor(role: str, tensor: TensorSpec, *, labelled: bool) -> str:
    labels = ' label_filename: "labels.txt"' if labelled else ""
    return f'{role} {{ name: "{tensor.name}" data_type: {_TYPES[tensor.dtype]} dims: {list(tensor.shape)}{labels} }}'


def _platform(manifest: Manifest) -> str:
    return "tensorrt_plan" if manifest.plan else "onnxruntime_onnx"


def _has_labels(manifest: Manifest) -> bool:
    return bool(manifest.labels) and any(output.name == "logits" for output in manifest.output_tensors)


def _quantized_for_tensorrt(manifest: Manifest) -> bool:
    return not manifest.plan and manifest.quantization is not None and not manifest.quantized_for_cpu
