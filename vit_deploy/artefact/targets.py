"""One row for each target, which is also a backend. Code asks the row, and does not compare names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from vit_deploy.artefact.precisions import FLOAT32, PRECISIONS, FloatType, Precision

TargetName = Literal["tensorrt", "rtx", "cuda", "cpu", "openvino"]


@dataclass(frozen=True, kw_only=True)
class MergingCosts:
    point: float  # what a merging point's small operators take, as a share of a block's time
    multiple: int = 1  # of which token counts should be
    most_points: int | None = None


@dataclass(frozen=True, kw_only=True)
class Target:
    name: TargetName
    backend: str  # "module.Class" in `runtime.backends`
    builder: str | None = None  # the module that compiles its plans; without one, the backend runs the ONNX file
    title: str
    on_gpu: bool = True
    gpus: tuple[str, ...] = ()  # the compute capabilities that it supports, if not all
    builds_anywhere: bool = False  # for GPUs that are not in the machine
    precisions: tuple[str, ...] = tuple(PRECISIONS)
    default: str = "fp16"
    lacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # precisions, by compute capability
    cautions: Mapping[str, str] = field(default_factory=dict)  # by precision
    integer_operators: bool = False  # 8-bit layers become ONNX Runtime's own operators, and the rest stays in FP32
    most_ranked: int | None = None  # the largest K of its TopK
    merging: MergingCosts = MergingCosts(point=0.25, multiple=8, most_points=4)

    def float_type(self, precision: Precision) -> FloatType:
        return FLOAT32 if precision.quantized_type and self.integer_operators else precision.float_type

    def supports(self, compute_capability: str) -> bool:
        return not self.gpus or compute_capability in self.gpus


TENSORRT = Target(
    name="tensorrt",
    backend="tensorrt.TensorRtBackend",
    builder="tensorrt",
    title="TensorRT",
    most_ranked=3840,
)
RTX = Target(
    name="rtx",
    backend="tensorrt.TensorRtBackend",
    builder="tensorrt_rtx",
    title="TensorRT-RTX",
    gpus=("7.5", "8.6", "8.9", "12.0", "12.1"),
    builds_anywhere=True,
    lacks={"7.5": ("fp32", "int8")},
    cautions={
        "int8": "TensorRT-RTX documents INT8 as weight-only, so this plan may be smaller but no faster than FP16."
    },
    most_ranked=3840,
)
CUDA = Target(name="cuda", backend="ort_cuda.CudaBackend", title="ONNX Runtime", precisions=("fp32", "fp16"))
CPU = Target(
    name="cpu",
    backend="ort.CpuBackend",
    title="ONNX Runtime",
    on_gpu=False,
    precisions=("fp32", "fp16", "int8"),
    default="fp32",
    cautions={"fp16": "ONNX Runtime widens FP16 on most CPUs: the file is smaller, and no faster than fp32."},
    integer_operators=True,
    merging=MergingCosts(point=0.06),
)
OPENVINO = replace(CPU, name="openvino", backend="openvino.OpenVinoBackend", title="OpenVINO", cautions={})

TARGETS: dict[str, Target] = {row.name: row for row in (TENSORRT, RTX, CUDA, CPU, OPENVINO)}  # in order of preference
