"""The JSON file beside each artefact: what it is, where it came from and what was proved about it."""

import shlex
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec

from vit_deploy.artefact.layer_names import by_block
from vit_deploy.artefact.metrics import Parity
from vit_deploy.artefact.outputs import OutputSpec, kind_before_format_4
from vit_deploy.artefact.precisions import PRECISIONS, FloatType, PrecisionName
from vit_deploy.artefact.spec import FREE, Architecture, BatchProfile, Origin, Outputs, Preprocessing, TensorSpec
from vit_deploy.artefact.targets import TARGETS, TargetName
from vit_deploy.artefact.text import TextInfo
from vit_deploy.errors import BadInput, writing
from vit_deploy.system.files import sha256_of, with_tilde

FORMAT_VERSION = 4
FIRST_WITH_COMMAND = 4  # older formats did not record all of the export's options


@dataclass(frozen=True)
class Checksum:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        return cls(path.stat().st_size, sha256_of(path))


@dataclass(frozen=True, kw_only=True)
class SelfCheck:
    """The verified graph's own answers for the built-in photographs."""

    tolerance: float  # the largest relative error allowed on any one photograph
    outputs: dict[str, bytes]  # little-endian float32 [photograph, value]; a wide output is sampled
    # In a range, the size to which each row's photograph is stretched. The photographs then come round again.
    sizes: tuple[tuple[int, int], ...] = ()
    unordered: tuple[str, ...] = ()  # a detector's outputs, of which each column is sorted, as queries may swap places


@dataclass(frozen=True, kw_only=True)
class SourceCheck:
    """The artefact against the source's own transform, module and scoring, from image files on."""

    library: str | None = None  # with its version
    compared: tuple[str, ...] = ()  # of pixels, blocks, pooling, head, scores and class names, those that agree
    mismatch: str | None = None  # where the two part
    not_checked: str | None = None  # why no library ran
    images: int = 0  # files on which the two were compared
    cost_of_changes: str | None = None  # to the source's own answers, where its preprocessing was changed

    def __str__(self) -> str:
        if self.not_checked:
            return f"not compared with its own library: {self.not_checked}"
        if self.mismatch:
            return f"differs from {self.library}, first at {self.mismatch}"
        files = f", from {self.images} image files on" if self.images else ""
        return f"agrees with {self.library} in {', '.join(self.compared)}{files}"


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    kind: Literal["product", "attention", "other"]
    precision: str | None  # of a product, its wider operand's; of the others, their narrowest input's
    nodes: tuple[str, ...]  # the graph's nodes that it does the work of


@dataclass(frozen=True, kw_only=True)
class PlanInfo:
    library: TargetName
    version: str
    compute_capabilities: tuple[str, ...]  # such as "8.9"; empty for TensorRT-RTX's portable default
    gpu: str | None  # the GPU that it was built on, if any
    graph_file: str
    graph_hash: str
    ran_on: str | None = None  # the GPU on which it passed its checks; None means not yet run
    builder_revision: int = 0  # see engine.builder.REVISION
    kernels: tuple[Kernel, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Quantization:
    calibration_images: int
    held_out_images: int
    quantized_share: float  # of all the multiply-adds; before format 4, of the linear layers' alone
    kept_float: tuple[str, ...]
    neuron_copies: dict[str, int] = field(default_factory=dict)  # extra inputs that widen an fc2's range
    attention_blocks: tuple[int, ...] = ()  # whose attention is in 8 bits
    for_vnni: bool = False  # a CPU graph's weights have 8 bits, not 7
    bf16_allowed: bool = False  # OpenVINO may run the steps between the 8-bit layers in BF16


@dataclass(frozen=True, kw_only=True)
class Repair:
    """What an export changed because the plan of its graph was wrong on a GPU, and what that cost there."""

    failure: str  # of the first plan
    gpu: str
    changes: dict[str, tuple[str, ...]]  # the layers that are now in "fp16", in "fp32", or use "gathers"
    builds: int  # that the search took
    batch: int  # at which both plans were timed
    latency_ms: float
    wrong_latency_ms: float  # of the first plan

    @property
    def described_changes(self) -> str:
        forms = {"fp16": "in FP16", "fp32": "in FP32", "gathers": "with gathers in place of GridSample"}
        return "; ".join(f"{by_block(layers)} {forms.get(form, form)}" for form, layers in self.changes.items())

    @property
    def described_cost(self) -> str:
        times = f"{self.latency_ms:.3g} ms at batch {self.batch} on {self.gpu}"
        return f"It takes {times}, where the wrong plan took {self.wrong_latency_ms:.3g} ms"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    written_by: str  # the vit-deploy version
    checksum: Checksum
    external_data: dict[str, Checksum] = field(default_factory=dict)  # weight files beside a graph over 2 GB
    source: Origin
    source_check: SourceCheck | None = None
    architecture: Architecture
    preprocessing: Preprocessing
    input: TensorSpec  # `pixels`, uint8 [height, width, 3], or `pixel_values`, float32 [3, height, width]
    output_tensors: tuple[TensorSpec, ...]
    outputs: Outputs
    batch: BatchProfile
    target: TargetName
    precision: PrecisionName
    layer_precisions: dict[str, PrecisionName] = field(default_factory=dict)
    quantization: Quantization | None = None
    merge_schedule: tuple[int, ...] = ()  # tokens removed in each block
    stream_scale: int = 1  # what the residual stream is divided by
    multiply_adds: int  # per image
    stock_multiply_adds: int  # of the unmodified model
    simplified: bool
    min_cosine: float
    min_agreement: float | None = None
    parity: tuple[Parity, ...] = ()
    plan: PlanInfo | None = None
    labels: tuple[str, ...] = ()  # the classes of `logits`
    output_labels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # those of other heads, by output
    self_check: SelfCheck | None = None  # None only while an export is still checking the graph
    fastest_backend: TargetName | None = None  # of those for a CPU, on the machine that exported it
    text: TextInfo | None = None
    text_files: dict[str, Checksum] = field(default_factory=dict)  # beside the artefact
    repair: Repair | None = None
    command: str = "vit-deploy export"  # that makes it again, less the target, the batch sizes and the files' name

    @cached_property
    def specs(self) -> dict[str, OutputSpec]:
        """What each output means."""
        specs = {}
        for tensor in self.output_tensors:
            name, is_integer = tensor.name, not tensor.dtype.startswith("float")
            kind = self.outputs.kinds.get(name)
            specs[name] = OutputSpec(
                name=name,
                shape=tensor.shape,
                kind=kind or kind_before_format_4(name, tensor.shape, is_integer, self.architecture.scoring),
                is_integer=is_integer,
                labels=self.labels if name == "logits" else self.output_labels.get(name, ()),
                covers=self.outputs.maps.get(name),
                decoding=self.outputs.decodings.get(name),
                kind_is_known=kind is not None,
            )
        return specs

    @property
    def embedding(self) -> OutputSpec | None:
        """The output that `embed` gives."""
        embeddings = [spec for spec in self.specs.values() if spec.kind == "embedding"]
        return min(embeddings, key=lambda spec: spec.name != "embedding", default=None)

    @property
    def graph_hash(self) -> str:
        """Identifies the ONNX graph, external weights included; for a plan, the graph that it was built from."""
        if self.plan:
            return self.plan.graph_hash
        return "+".join(part.sha256 for part in (self.checksum, *self.external_data.values()))

    def bulk_batch(self, backend: str) -> int:
        """A plan's kernels are tuned for `opt`. On a CPU more gains nothing, and delays the overlap with decoding."""
        target = TARGETS[backend]
        return self.batch.max if target.on_gpu and not target.builder else self.batch.opt

    @property
    def quantized_for_cpu(self) -> bool:
        return TARGETS[self.target].integer_operators and self.quantization is not None

    @property
    def has_full_8_bit_weights(self) -> bool:
        integers = self.quantization is not None and PRECISIONS[self.precision].quantized_type == "int8"
        return integers and (not self.quantized_for_cpu or bool(self.quantization and self.quantization.for_vnni))

    @property
    def float_type(self) -> FloatType:
        return TARGETS[self.target].float_type(PRECISIONS[self.precision])


def manifest_path(artefact: Path) -> Path:
    return artefact.with_name(f"{artefact.name}.json")


def write_manifest(artefact: Path, manifest: Manifest) -> Path:
    """Write beside a staged artefact; publishing is what makes it atomic."""
    path = manifest_path(artefact)
    with writing(path):
        path.write_bytes(msgspec.json.format(msgspec.json.encode(_without_home(manifest)), indent=1) + b"\n")
    return path


def _without_home(manifest: Manifest) -> Manifest:
    """A manifest is shipped, and a home folder has its owner's name."""
    source = manifest.source
    source = replace(
        source,
        model=source.model and with_tilde(source.model),
        weights_file=source.weights_file and with_tilde(source.weights_file),
    )
    words = [with_tilde(word) for word in shlex.split(manifest.command or "")]
    command = " ".join(f"~/{shlex.quote(word[2:])}" if word[:2] == "~/" else shlex.quote(word) for word in words)
    return replace(manifest, source=source, command=command or manifest.command)


def find_manifest(artefact: Path) -> Manifest | None:
    """The artefact's manifest, with every checksum verified; None for a file from another tool."""
    if not artefact.is_file():
        graph = artefact.parent / f"{artefact.stem}.onnx"
        cure = f"\n{graph} is beside it. Use that, or make the plan with: vit-deploy build --onnx {graph}"
        raise BadInput(f"There is no file {artefact}.{cure if artefact.suffix == '.plan' and graph.is_file() else ''}")
    if artefact.suffix.lower() not in (".onnx", ".plan", ".engine", ".trt"):
        raise BadInput(f"{artefact} is neither a .plan nor an .onnx file.")
    if not manifest_path(artefact).exists():
        return None
    manifest = parse_manifest(manifest_path(artefact))
    _verify_file(artefact, manifest.checksum)
    for name, checksum in (manifest.external_data | manifest.text_files).items():
        _verify_file(artefact.with_name(name), checksum)
    return manifest


def read_manifest(artefact: Path) -> Manifest:
    manifest = find_manifest(artefact)
    if manifest is None:
        raise BadInput(
            f"{artefact} has no manifest: {manifest_path(artefact)} is missing.\n"
            "Copy the two files together. A file from another tool works with build, bench, inspect "
            "and load(path, check=False).run(...)."
        )
    return manifest


def parse_manifest(path: Path) -> Manifest:
    """Read a manifest without looking at the files that it describes."""
    try:
        fields = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict)
        version = fields.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise BadInput(f"{path} has format {version}; this vit-deploy reads up to {FORMAT_VERSION}. Upgrade it.")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError("it has no valid format_version")
        manifest = _migrated(msgspec.convert(fields, Manifest))
        _check_consistent(manifest)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        if str(error).startswith("Invalid enum value"):
            raise BadInput(
                f"{path} has a setting that this vit-deploy does not know: {error}.\n"
                "A later release probably wrote it. Upgrade vit-deploy."
            ) from error
        raise BadInput(f"The manifest {path} is damaged: {error}.\nCopy it again, or export again.") from error
    return manifest


def _migrated(manifest: Manifest) -> Manifest:
    """Fills in what an older format lacks and no default stands for. `format_version` stays as it was written."""
    if manifest.format_version >= FIRST_WITH_COMMAND:
        return manifest
    options = {
        "--model": manifest.source.model or "MODEL",
        "--weights": manifest.source.weights_file,
        "--precision": manifest.precision,
        "--calibration": "FOLDER" if manifest.quantization else None,
        "--merge-tokens": ",".join(map(str, (*manifest.merge_schedule, 0))) if manifest.merge_schedule else None,
    }
    words = (word for flag, value in options.items() if value for word in (flag, value))
    return replace(manifest, command=shlex.join(["vit-deploy", "export", *words]))


def _check_consistent(manifest: Manifest) -> None:
    """People edit manifests, most often the labels, and no checksum covers them."""
    beside = [*manifest.external_data, *manifest.text_files, *([manifest.plan.graph_file] if manifest.plan else [])]
    shapes, images = {tensor.name: tensor.shape for tensor in manifest.output_tensors}, manifest.preprocessing
    input_size = manifest.input.shape[:2] if manifest.input.dtype == "uint8" else manifest.input.shape[1:]
    faults: dict[str, object] = {
        "it names a file outside its own folder": any(Path(name).name != name or name in ("", "..") for name in beside),
        "its text tower names files that it does not list": manifest.text
        and not {manifest.text.graph_file, manifest.text.tokenizer_file} <= manifest.text_files.keys(),
        "its plan names no builder": manifest.plan and not TARGETS[manifest.plan.library].builder,
        "its outputs and its output_tensors differ": set(shapes) != set(manifest.outputs.names),
        "its preprocessing does not give its input's size": input_size
        != ((FREE, FREE) if images.sizes else images.size),
        "its preprocessing does not give its input's channels": {len(images.mean), len(images.std)}
        != {images.input_channels},
        "an output is paired with one that it does not have": any(
            each.paired not in (None, *shapes) for each in manifest.outputs.decodings.values()
        ),
        "its preprocessing has no size or no deviation": min(images.resize_to) < 1 or 0 in images.std,
        "its batch sizes are out of order": not 1 <= manifest.batch.opt <= manifest.batch.max,
    }
    for name, labels in {"logits": manifest.labels, **manifest.output_labels}.items():
        spec = manifest.specs.get(name)
        fault = f"it has {len(labels)} labels for {(spec and spec.classes) or 0} classes of {name!r}"
        faults[fault] = labels and not (spec and spec.takes_labels(len(labels)))
    faults["its output_labels name the classes of logits, as its labels do"] = "logits" in manifest.output_labels
    if found := [fault for fault, present in faults.items() if present]:
        raise ValueError(found[0])


def _verify_file(path: Path, expected: Checksum) -> None:
    try:
        size = path.stat().st_size
        if size != expected.size:
            problem = f"it has {size:,} bytes where {expected.size:,} were written"
        elif sha256_of(path) != expected.sha256:
            problem = "its checksum differs"
        else:
            return
    except OSError as error:
        problem = f"it cannot be read ({error.strerror})"
    raise BadInput(
        f"{path} does not match its manifest: {problem}.\n"
        "It is damaged, truncated or from another export. Copy the files again, or export again."
    )
