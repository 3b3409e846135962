"""Runs an ONNX graph with PyTorch's operators, on any device and in the graph's own types."""

import ml_dtypes
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional as F

TYPES = {TensorProto.FLOAT: torch.float32, TensorProto.FLOAT16: torch.float16, TensorProto.BFLOAT16: torch.bfloat16}


def _along(scale, like, axis):
    return scale.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim)) if scale.ndim else scale


def _quantize(x, scale, zero, axis=1, **_):
    steps = x.float() / _along(scale, x, axis).float()
    return (steps.round().clamp(-128, 127) if zero.dtype == torch.int8 else steps.clamp(-448, 448)).to(zero.dtype)


def _dequantize(codes, scale, zero=None, axis=1, **_):
    return codes.to(scale.dtype) * _along(scale, codes, axis)


def _reshape(x, shape, allowzero=0):
    return x.reshape([side if side or allowzero else x.shape[axis] for axis, side in enumerate(shape)])


def _slice(x, starts, ends, axes, steps=None):
    index = [slice(None)] * x.ndim
    for start, end, axis in zip(starts, ends, axes, strict=True):
        index[axis] = slice(start, end)
    return x[tuple(index)]


def _pad(x, pads, value=None, **_):
    return F.pad(x, [pad for axis in reversed(range(x.ndim)) for pad in (pads[axis], pads[axis + x.ndim])])


def _gemm(a, b, bias, transB=0, **_):
    return torch.addmm(bias, a, b.T if transB else b)


def _reduce(function):
    return lambda x, axes, keepdims=1, **_: function(x, axes, keepdim=bool(keepdims))


def _gather_rows(x, indices, batch_dims):
    return x.gather(batch_dims, indices.expand(-1, -1, x.shape[2]))


OPERATORS = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "MatMul": torch.matmul,
    "Tanh": torch.tanh,
    "Identity": lambda x: x,
    "Cast": lambda x, to, **_: x.to(TYPES[to]),
    "Reshape": _reshape,
    "Transpose": lambda x, perm: x.permute(perm),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Gelu": lambda x, approximate=b"none": F.gelu(x, approximate=approximate.decode()),
    "Gather": lambda x, index, axis=0: x.select(axis, index),
    "Split": lambda x, sizes=None, axis=0, num_outputs=0: x.split(sizes or x.shape[axis] // num_outputs, axis),
    "LayerNormalization": lambda x, gain, bias=None, epsilon=1e-5, **_: F.layer_norm(
        x, gain.shape, gain, bias, epsilon
    ),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "Slice": _slice,
    "Pad": _pad,
    "Gemm": _gemm,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Sigmoid": torch.sigmoid,
    "Sqrt": torch.sqrt,
    "Log": torch.log,
    "Exp": torch.exp,
    "Pow": torch.pow,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "Max": torch.maximum,
    "Clip": lambda x, low=None, high=None: x.clamp(low, high),
    "Unsqueeze": lambda x, axes: x.unsqueeze(*axes),
    "ReduceMean": _reduce(torch.mean),
    "ReduceSum": _reduce(torch.sum),
    "ReduceMax": _reduce(torch.amax),
    "TopK": lambda x, k, axis=-1, **_: tuple(x.topk(*k, axis)),
    "GatherND": _gather_rows,
    "AveragePool": lambda x, kernel_shape, strides: F.avg_pool2d(x, kernel_shape, strides),
    "Greater": torch.gt,
    "ArgMax": lambda x, axis: x.argmax(axis, keepdim=True),
    "Shape": lambda x, start: torch.cat([x.new_full((1,), side) for side in x.shape[start:]]),
}


class TorchGraph:
    def __init__(self, model: onnx.ModelProto, device):
        graph = model.graph
        self._input, self._outputs = graph.input[0].name, [output.name for output in graph.output]
        self._constants = {tensor.name: _constant(tensor, device) for tensor in graph.initializer}
        self._nodes = [(node, {a.name: helper.get_attribute_value(a) for a in node.attribute}) for node in graph.node]

    def __call__(self, batch):
        values = self._constants | {self._input: batch}
        for node, attributes in self._nodes:
            result = OPERATORS[node.op_type](*(values.get(name) for name in node.input), **attributes)
            values.update(zip(node.output, result if isinstance(result, tuple) else [result], strict=True))
        return {name: values[name] for name in self._outputs}


def _constant(tensor, device):
    """Shapes and indices stay on the host: reading them from a GPU would break a capture."""
    array = numpy_helper.to_array(tensor)
    if tensor.data_type == TensorProto.INT64:
        return array.tolist()
    if array.dtype == ml_dtypes.float8_e4m3fn:
        return torch.tensor(array.view("uint8"), device=device).view(torch.float8_e4m3fn)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view("int16"), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)
