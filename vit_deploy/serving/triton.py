"""A model repository for Triton Inference Server."""

import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from vit_deploy import progress
from vit_deploy.artefact.manifest import (
    Checksum,
    Manifest,
    manifest_path,
    parse_manifest,
    read_manifest,
    write_manifest,
)
from vit_deploy.artefact.spec import SizeRange, TensorSpec
from vit_deploy.artefact.targets import TARGETS, TENSORRT
from vit_deploy.errors import BadInput, writing
from vit_deploy.runtime.loading import artefact_at
from vit_deploy.system.files import StrPath, protect_inputs, staging

_HEADER = "# Written by vit-deploy."
_SMALL_BATCH = 8  # up to here, launching the kernels takes about as long as running them
_CONFIG, _LABELS = "config.pbtxt", "labels.txt"
_MODEL_FILES = Path("1/model.plan"), Path("1/model.onnx"), Path("1/model.onnx/model.onnx")


@dataclass(frozen=True, kw_only=True)
class TritonModel:
    repository: Path
    name: str
    platform: str
    max_batch: int
    tensorrt_version: str | None  # that the server must have, for a plan
    sizes: SizeRange | None  # that clients may send, if there is more than one


def write_repository(engine: StrPath, out: StrPath, serving_cpu: str = "any") -> TritonModel:
    """Adds the artefact to the repository `out`, as a model named after its file. Other models there are kept.

    `serving_cpu` is "vnni" if Triton will run only on CPUs that cannot overflow on full 8-bit weights.
    """
    engine, out = artefact_at(engine), Path(out)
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
    if manifest.quantized_for_cpu and manifest.has_full_8_bit_weights and serving_cpu != "vnni":
        raise BadInput(
            f"{engine} has full 8-bit weights. On an x86 CPU without VNNI, Triton would overflow their sums and give "
            "wrong answers.\nExport it again with `serving_cpu='any'`. Or, if every CPU that Triton runs on has VNNI, "
            "repeat this command with `serving_cpu='vnni'`."
        )
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", engine.stem).strip("._") or "vit"  # it goes into URLs
    folder = (out / name).resolve()  # a link to the folder stays a link
    protect_inputs([engine, manifest_path(engine), *map(engine.with_name, manifest.external_data)], [folder])
    with writing(folder):
        edited = _edits_to_keep(folder, name, manifest) if folder.exists() else []
    with staging(folder) as scratch, writing(folder):
        _write_model(scratch / "new", name, engine, manifest)
        _carry_over(folder, scratch / "new", edited)
        _swap(scratch / "new", folder, scratch / "earlier")
    for file in edited:
        progress.note(f"{out / name / file} was edited, and is kept as it is.")
    return TritonModel(
        repository=out,
        name=name,
        platform=_platform(manifest),
        max_batch=manifest.batch.max,
        tensorrt_version=manifest.plan.version if manifest.plan else None,
        sizes=manifest.preprocessing.sizes,
    )


def _edits_to_keep(folder: Path, name: str, manifest: Manifest) -> list[str]:
    """Returns the text files that the user has edited. Raises if writing the model would lose any work of theirs.

    The earlier model's manifest tells what was written. An edit can stay if the new model needs the very same text.
    """
    foreign = BadInput(f"{folder} holds files that vit-deploy did not write.\nMove it, or choose another `out`.")
    config, files = folder / _CONFIG, {path.relative_to(folder) for path in folder.rglob("*")}
    found = [path for path in map(manifest_path, _MODEL_FILES) if path in files]
    if not found or not config.is_file() or not config.read_bytes().startswith(_HEADER.encode()):
        raise foreign
    earlier = parse_manifest(folder / found[0])
    written, needed, model_file = _text_files(name, earlier), _text_files(name, manifest), _model_file(earlier)
    ours = {*map(Path, written), model_file, found[0], *map(model_file.with_name, earlier.external_data)}
    if files - ours - set(model_file.parents):
        raise foreign
    edited = [file for file, text in written.items() if _is_edited(folder / file, text)]
    for file in edited:
        if needed.get(file) != written[file]:
            raise BadInput(
                f"{folder / file} was edited, and the new model needs a different one.\n"
                f"Move {folder} out of the repository, run this again, and repeat the edits in the new file."
            )
    return edited


def _is_edited(path: Path, written: bytes) -> bool:
    if not path.exists():
        return False
    first = 1 if path.name == _CONFIG else 0  # the header's wording is no part of the config
    return path.is_symlink() or path.read_bytes().splitlines()[first:] != written.splitlines()[first:]


def _model_file(manifest: Manifest) -> Path:
    plan, graph, graph_of_several_files = _MODEL_FILES
    if manifest.plan:
        return plan
    return graph_of_several_files if manifest.external_data else graph


def _text_files(name: str, manifest: Manifest) -> dict[str, bytes]:
    files = {_CONFIG: _config(name, manifest).encode()}
    if _has_labels(manifest):
        # Triton finds a label by its line number, so a label must not span lines.
        files[_LABELS] = "".join(" ".join(label.splitlines()) + "\n" for label in manifest.labels).encode()
    return files


def _write_model(folder: Path, name: str, engine: Path, manifest: Manifest) -> None:
    model_file = folder / _model_file(manifest)
    model_file.parent.mkdir(parents=True)
    copies = {engine: (model_file, manifest.checksum)}
    for weights, checksum in manifest.external_data.items():
        copies[engine.with_name(weights)] = model_file.with_name(weights), checksum
    for source, (copy, checksum) in copies.items():
        shutil.copyfile(source, copy)
        if Checksum.of(copy) != checksum:
            raise BadInput(f"{source} changed while it was being copied. Run this again.")
    # Clients need its preprocessing, and `verify` works on the copy. Triton gets the image tower alone.
    write_manifest(model_file, replace(manifest, text=None, text_files={}))
    for file, text in _text_files(name, manifest).items():
        (folder / file).write_bytes(text)


def _carry_over(earlier: Path, new: Path, edited: list[str]) -> None:
    """Gives the new folder the permissions of what it replaces, and the files that were edited."""
    for path in (*new.rglob("*"), new):
        before = earlier / path.relative_to(new)
        if before.exists() and before.is_dir() == path.is_dir():
            shutil.copymode(before, path)
    for file in edited:
        (new / file).unlink()
        shutil.copy2(earlier / file, new / file, follow_symlinks=False)


def _swap(new: Path, folder: Path, earlier: Path) -> None:
    try:
        if folder.exists():
            folder.rename(earlier)
        new.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)


def _config(name: str, manifest: Manifest) -> str:
    # Triton would rank a detector's or a mask's logits as one flat list, and name the wrong classes.
    labelled = "logits" if _has_labels(manifest) and len(manifest.specs["logits"].shape) == 1 else None
    sizes = manifest.preprocessing.sizes
    # On a GPU, a second instance copies while the first computes. On a CPU, one instance uses every core.
    instances = "kind: KIND_GPU count: 2" if TARGETS[manifest.target].on_gpu else "kind: KIND_CPU count: 1"
    lines = [
        f"{_HEADER} Edits below this line are kept when the model is written again.",
        f'name: "{name}"',
        f'platform: "{_platform(manifest)}"',
        f"max_batch_size: {manifest.batch.max}",
        _tensor("input", manifest.input, labelled=False) + (f"  # {sizes}" if sizes else ""),
        *(_tensor("output", output, labelled=output.name == labelled) for output in manifest.output_tensors),
        "dynamic_batching { max_queue_delay_microseconds: 100 }",
        f"instance_group {{ {instances} }}",
    ]
    if _quantized_for_tensorrt(manifest):
        lines.append("optimization { graph { level: 2 } }  # no rewrites: Q/DQ runs as it was verified")
    if manifest.plan and not sizes:  # a CUDA graph is for one shape
        lines += ["optimization { cuda {", "  graphs: true", *_graph_specs(manifest), "} }"]
    return "\n".join(lines) + "\n"


def _graph_specs(manifest: Manifest) -> list[str]:
    """With dynamic batching, Triton would capture only batch 1 and the maximum."""
    batch, pixels = manifest.batch, manifest.input
    sizes = sorted({*range(1, min(_SMALL_BATCH, batch.max) + 1), batch.opt, batch.max})
    shape = f"input {{ key: {_quoted(pixels.name)} value {{ dim: {list(pixels.shape)} }} }}"
    return [f"  graph_spec {{ batch_size: {size} {shape} }}" for size in sizes]


def _tensor(role: str, tensor: TensorSpec, *, labelled: bool) -> str:
    fields = [f"name: {_quoted(tensor.name)}", f"data_type: TYPE_{tensor.dtype.replace('float', 'fp').upper()}"]
    # Triton takes no empty dims, and asks for this form where each image has one number.
    fields.append(f"dims: {list(tensor.shape)}" if tensor.shape else "dims: [1] reshape { shape: [] }")
    if labelled:
        fields.append(f'label_filename: "{_LABELS}"')
    return f"{role} {{ {' '.join(fields)} }}"


def _quoted(name: str) -> str:
    return f'"{CEscape(name, as_utf8=True)}"'


def _platform(manifest: Manifest) -> str:
    return "tensorrt_plan" if manifest.plan else "onnxruntime_onnx"


def _has_labels(manifest: Manifest) -> bool:
    return bool(manifest.labels) and any(output.name == "logits" for output in manifest.output_tensors)


def _quantized_for_tensorrt(manifest: Manifest) -> bool:
    return not manifest.plan and manifest.quantization is not None and not manifest.quantized_for_cpu
