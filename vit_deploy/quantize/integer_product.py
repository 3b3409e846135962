"""An INT8 linear layer on ONNX Runtime's kernel. PyTorch would multiply its codes as floats, far more slowly."""

from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from vit_deploy.quantize.formats import CPU_INT8, LOWEST_CODE, Format
from vit_deploy.runtime.backends import ort
from vit_deploy.system.cpus import saturates_8_bit_sums


def is_exact_here(format: Format, device: torch.device) -> bool:
    return device.type == "cpu" and format.is_integer and (format == CPU_INT8 or not saturates_8_bit_sums())


def integer_product(x: Tensor, step: Tensor, zero_code: int, codes: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    """Rounds `x` to its `step`, and multiplies it by `codes` [in, out], whose `scales` are one for each output."""
    zero = torch.tensor(zero_code - LOWEST_CODE, dtype=torch.uint8)
    given = {"x": x, "step": step, "zero": zero, "codes": codes, "scales": scales, "bias": bias}
    (y,) = _session().run(None, {name: values.detach().contiguous().numpy() for name, values in given.items()})
    return torch.from_numpy(y)


@cache
def _session() -> Any:
    x, step, scales, bias, y = (ir.val(name, ir.DataType.FLOAT) for name in ("x", "step", "scales", "bias", "y"))
    zero, codes = ir.val("zero", ir.DataType.UINT8), ir.val("codes", ir.DataType.INT8)
    quantizer = ir.node("QuantizeLinear", [x, step, zero])
    operands = [quantizer.outputs[0], codes, step, scales, zero, None, bias]
    product = ir.node("MatMulIntegerToFloat", operands, domain="com.microsoft", outputs=[y])
    inputs, opsets = [x, step, zero, codes, scales, bias], {"": 21, "com.microsoft": 1}
    graph = ir.Graph(inputs, [y], nodes=[quantizer, product], opset_imports=opsets, name="product")
    options = ort.session_options(threads=torch.get_num_threads(), optimize=False, one_size=False)
    options.enable_cpu_mem_arena = False  # it would hold its largest batch for as long as the process lives
    model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    return ort.open_session(model, options, ["CPUExecutionProvider"])
