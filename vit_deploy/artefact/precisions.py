"""One row for each precision. Code asks the row, and does not compare names."""

from dataclasses import dataclass
from typing import Literal

PrecisionName = Literal["fp32", "fp16", "bf16", "int8", "fp8"]

MERGED_MIN_COSINE = 0.99  # the default budget with token merging, in any precision


@dataclass(frozen=True, kw_only=True)
class FloatType:
    precision: PrecisionName
    onnx_type: str
    limits: tuple[float, ...] = ()  # layers with larger values stay in FP32; tried in turn until the budget is met
    runs_on_cpu: bool = True  # ONNX Runtime widens it; otherwise it can only be simulated there

    @property
    def is_narrow(self) -> bool:
        return self.onnx_type != "FLOAT"


FLOAT32 = FloatType(precision="fp32", onnx_type="FLOAT")
# A quarter of the largest FP16 leaves room for images that were not measured. Short of overflow, large values still
# round coarsely: the step at 2,048 is 2.
FLOAT16 = FloatType(precision="fp16", onnx_type="FLOAT16", limits=(65504 / 4, 2048, 256))
BFLOAT16 = FloatType(precision="bf16", onnx_type="BFLOAT16", runs_on_cpu=False)


@dataclass(frozen=True, kw_only=True)
class FusedAttention:
    """What TensorRT's 8-bit attention kernels take. Outside these limits it splits, and is slower than in FP16."""

    head_sizes: tuple[int, ...]
    fewest_tokens: int = 1
    most_tokens: int | None = None
    newest_gpu: str | None = None  # of those that NVIDIA lists; TensorRT-RTX's compiler shows it for its own


@dataclass(frozen=True, kw_only=True)
class Precision:
    name: PrecisionName
    float_type: FloatType  # of all that is not quantized
    quantized_type: str | None = None  # PyTorch's name for the type in which the blocks' linear layers multiply
    min_cosine: float  # the default budget
    attention: FusedAttention | None = None
    oldest_gpu: str = "0.0"  # a compute capability
    oldest_tensorrt: str = "0.0"

    def __str__(self) -> str:
        return self.name.upper()


PRECISIONS: dict[str, Precision] = {
    row.name: row
    for row in (
        Precision(name="fp32", float_type=FLOAT32, min_cosine=0.99999),
        Precision(name="fp16", float_type=FLOAT16, min_cosine=0.999),
        Precision(name="bf16", float_type=BFLOAT16, min_cosine=0.999, oldest_gpu="8.0"),
        Precision(
            name="int8",
            float_type=FLOAT16,
            quantized_type="int8",
            min_cosine=0.995,
            attention=FusedAttention(head_sizes=(16, 32, 64), most_tokens=512, newest_gpu="9.0"),
        ),
        Precision(
            name="fp8",
            float_type=FLOAT16,
            quantized_type="float8_e4m3fn",
            min_cosine=0.995,
            attention=FusedAttention(head_sizes=tuple(range(32, 257, 16)), fewest_tokens=32),
            oldest_gpu="8.9",
            oldest_tensorrt="10.6",
        ),
    )
}
