"""The 8-bit number formats, and rounding to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vit_deploy.artefact.precisions import Precision
from vit_deploy.artefact.targets import Target
from vit_deploy.system.cpus import has_vnni

LOWEST_CODE, HIGHEST_CODE = -128, 127


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    weight_limit: int  # the largest weight code
    for_cpu: bool = False

    @property
    def is_integer(self) -> bool:
        return self.dtype == torch.int8

    @property
    def codes_in_a_range(self) -> int:
        """Of an input that is hardly ever negative. Without a zero point, the negative codes go unused."""
        return HIGHEST_CODE - LOWEST_CODE if self.for_cpu else HIGHEST_CODE

    def round_weights(self, scaled: Tensor) -> Tensor:
        clipped = scaled.clamp(-self.weight_limit, self.weight_limit)
        return clipped.round() if self.is_integer else clipped.to(self.dtype).float()

    def round_inputs(self, scaled: Tensor, zero_code: int = 0) -> Tensor:
        """May overwrite `scaled`."""
        if self.is_integer:
            return scaled.round_().clamp_(LOWEST_CODE - zero_code, HIGHEST_CODE - zero_code)
        return self.round_weights(scaled)

    def zero_point(self, zero_code: int) -> Tensor:
        """A CPU's kernels take unsigned inputs."""
        if self.for_cpu:
            return torch.tensor(zero_code - LOWEST_CODE, dtype=torch.uint8)
        return torch.zeros(()).to(self.dtype)

    def valid_scale(self, scale: Tensor) -> Tensor:
        """The next scale up that is positive, and on a GPU exact in FP16."""
        if self.for_cpu:
            return scale.float().clamp(min=1e-12)
        scale = scale.float().clamp(min=2.0**-24 if self.is_integer else 2.0**-14)
        half = scale.half()
        half = torch.where(half.float() < scale, (half.view(torch.int16) + 1).view(torch.float16), half)
        return torch.where(half.isfinite(), half.float(), scale)  # beyond FP16, the range check keeps the layer in FP32


INT8 = Format(torch.int8, 127)
FP8 = Format(torch.float8_e4m3fn, 448)
# Without VNNI, x86 adds pairs of products in 16 bits: 2 x 255 x 64 is the most that cannot saturate.
CPU_INT8 = Format(torch.int8, 64, for_cpu=True)
VNNI_INT8 = Format(torch.int8, 127, for_cpu=True)


def format_for(precision: Precision, target: Target, serving_cpu: str | None = None) -> Format:
    """Without a `serving_cpu`, a graph for the CPU is made for one like this machine's."""
    for_vnni = has_vnni() if serving_cpu is None else serving_cpu == "vnni"
    wanted = getattr(torch, str(precision.quantized_type)), target.integer_operators
    return next(
        format
        for format in (INT8, FP8, VNNI_INT8 if for_vnni else CPU_INT8)
        if (format.dtype, format.for_cpu) == wanted
    )
