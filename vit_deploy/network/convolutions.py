"""A traced model's convolutions: each with its batch norm folded in, and the tensors that it needs in 8 bits."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn import functional as F

from vit_deploy.reference.calls import is_close
from vit_deploy.reference.capture import BATCH, Values, ancestors, argument, constant, op_of, shape_of, varies

NARROWEST = 16  # a layer with fewer inputs or outputs gains little from 8 bits
_SETTINGS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_AFFINE = ("add", "sub", "mul", "div", "batch_norm", "_native_batch_norm_legit_no_training", "getitem")
_BY_CHANNEL = ("relu", "leaky_relu", "max_pool2d", "avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d")
_FAR = 2.0**20  # a slope that is read this far from zero is not lost in the offset's rounding


class Conv(nn.Module):
    weight: Tensor  # [out, in, height, width]
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.settings)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, settings: dict[str, Any]) -> Tensor:
    # PyTorch would otherwise reorder the channels before and after each convolution.
    x = x if torch.onnx.is_in_onnx_export() else x.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias, **settings)


class FeatureMap(nn.Module):
    """Marks a tensor beside a convolution, where a quantizer may go. All of the tensor's readers come after it."""

    factor: Tensor | None  # for each channel, where no reader's weights can take it

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.quantizer: nn.Module = nn.Identity()
        self.register_buffer("factor", None)

    def forward(self, x: Tensor) -> Tensor:
        x = self.quantizer.forward(x)  # calling `forward` itself keeps its nodes in this layer
        return x if self.factor is None else x * self.factor


class ConvMaps(NamedTuple):
    """The feature maps of a convolution that can be quantized."""

    input: str
    output: str  # past its ReLU
    is_summed: bool  # its output goes into a residual sum
    is_shortcut: bool  # with that of a later convolution

    def within(self, holder: str) -> "ConvMaps":
        return self._replace(input=f"{holder}.{self.input}", output=f"{holder}.{self.output}")


class ChannelGroup(NamedTuple):
    """Feature maps whose channels can each be divided by a factor, if the writers divide and the readers multiply."""

    maps: tuple[str, ...]
    writers: tuple[str, ...]
    readers: tuple[str, ...]  # convolutions, or else the one map itself

    def within(self, holder: str) -> "ChannelGroup":
        return ChannelGroup(*(tuple(f"{holder}.{name}" for name in names) for names in self))


def is_conv(node: Node) -> bool:
    if op_of(node) != "conv2d" or not varies(node) or len(shape_of(node)) != 4:
        return False
    image, *others = node.all_input_nodes
    return image is node.args[0] and all(constant(each) is not None for each in others)


class Convolutions:
    """Those among a traced part's nodes."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._nodes, self._outputs = set(nodes), outputs
        self._chains = {node: self._affine_chain(node) for node in nodes if is_conv(node)}
        self._results = {chain[-1]: node for node, chain in self._chains.items()}
        self.folded = {node for chain in self._chains.values() for node in chain[1:]}  # into a convolution
        products = [node for node in nodes if op_of(node) in ("conv2d", "linear")]
        # A stem's result is read by blocks, which are not among the nodes.
        streams = [node for node in outputs if any(user.op != "output" and user not in nodes for user in node.users)]
        self._feeding = set(ancestors([*streams, *(node.all_input_nodes[0] for node in products)]))

    def layer(self, node: Node) -> Conv:
        weight, bias = constant(node.args[1]), constant(argument(node, 2, "bias"))
        assert weight is not None
        bias = torch.zeros(len(weight)) if bias is None else bias
        if (last := self._chains[node][-1]) is not node:
            factor, offset = _factor_and_offset(node, last)
            weight, bias = weight * factor[:, None, None, None], bias * factor + offset
        settings = {
            name: argument(node, index, name, usual) for index, (name, usual) in enumerate(_SETTINGS.items(), 3)
        }
        return Conv(weight, bias, settings)

    def is_fused(self, node: Node) -> bool:
        """Returns whether this is a ReLU, a sum or a pooling that a compiler runs along with a convolution."""
        inputs = node.all_input_nodes
        if op_of(node) not in ("relu", "add", "max_pool2d") or not all(map(varies, inputs)):
            return False
        return any(each in self._results or self.is_fused(each) for each in inputs if each in self._nodes)

    def quantizable(self) -> dict[Node, tuple[Node, Node, bool, bool]]:
        """Returns each one that 8 bits would speed up, with what a `ConvMaps` holds.

        An input is rounded after any pooling. Ahead of it, OpenVINO 2026.5 gets DETR wrong in a range of sizes, and
        TensorRT-RTX runs the next convolutions of an FP8 graph in FP16.
        """
        return {
            node: (node.all_input_nodes[0], self._output(node), *self._in_a_sum(node))
            for node in filter(self._gains, self._chains)
        }

    def channel_groups(self) -> Iterator[tuple[list[Node], list[Node], list[Node]]]:
        """Yields each set of tensors that only convolutions enter and leave, with those that write and read it."""
        seen = set[Node]()
        for start in self._results:
            if start not in seen:
                seen |= (tensors := self._joined_by_channel(start))
                users = {user for each in tensors for user in each.users if varies(user)}
                readers = {user for user in users if not self._passes_factors(user)}
                is_made_here = all(each in self._results or self._passes_factors(each) for each in tensors)
                are_dense = all(each in self._chains and argument(each, 6, "groups", 1) == 1 for each in readers)
                if is_made_here and are_dense and not any(each in self._outputs for each in tensors):
                    yield (
                        sorted(tensors),
                        sorted(self._results[each] for each in tensors & {*self._results}),
                        sorted(readers),
                    )

    def _joined_by_channel(self, start: Node) -> set[Node]:
        found, waiting = set[Node](), [start]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += filter(self._passes_factors, node.users)
                waiting += filter(varies, node.all_input_nodes) if self._passes_factors(node) else ()
        return found

    def _passes_factors(self, node: Node) -> bool:
        """Returns whether a positive factor on each channel of its inputs comes out on its result."""
        if node not in self._nodes or node in self.folded or not varies(node):
            return False
        is_sum = op_of(node) == "add" and all(varies(each) and shape_of(each) == shape_of(node) for each in node.args)  # type: ignore[arg-type]
        return is_sum or op_of(node) in _BY_CHANNEL

    def _gains(self, node: Node) -> bool:
        """Not a grouped one, whose time goes into memory; nor one on a single row, nor the last, which is a head.

        One on the pixels would have its few channels padded, and would add the most error of all.
        """
        (images, outputs, *sides), inputs = shape_of(node), shape_of(node.all_input_nodes[0])[1]
        is_large = images * math.prod(sides) > BATCH and min(inputs, outputs) >= NARROWEST
        return is_large and argument(node, 6, "groups", 1) == 1 and node in self._feeding

    def _output(self, node: Node) -> Node:
        reader = self._only_reader(last := self._chains[node][-1])
        return reader if reader and op_of(reader) == "relu" else last

    def _in_a_sum(self, node: Node) -> tuple[bool, bool]:
        reader = self._only_reader(last := self._chains[node][-1])
        summed = reader.all_input_nodes if reader and op_of(reader) == "add" else []
        return bool(summed), any(each in self._results and each > last for each in summed)

    def _affine_chain(self, node: Node) -> list[Node]:
        """Returns the convolution, and the operators after it that only scale and shift each channel."""
        chain, best = [node], 1
        while (reader := self._only_reader(chain[-1])) and _may_be_affine(reader, chain[-1]):
            chain.append(reader)
            if shape_of(reader) == shape_of(node) and _is_affine(node, reader):
                best = len(chain)
            elif shape_of(reader):  # a batch norm's tuple has no shape, and its first item is still to come
                break
        return chain[:best]

    def _only_reader(self, node: Node) -> Node | None:
        readers = list(filter(varies, node.users))
        return readers[0] if len(readers) == 1 and readers[0] in self._nodes and node not in self._outputs else None


def _may_be_affine(node: Node, x: Node) -> bool:
    in_training = op_of(node) == "batch_norm" and argument(node, 5, "training")
    others = [each for each in node.all_input_nodes if each is not x]
    return op_of(node) in _AFFINE and not in_training and all(constant(each) is not None for each in others)


def _at(value: float, conv: Node, last: Node) -> Tensor:
    return Values({conv: torch.full((1, shape_of(conv)[1], 1, 1), value)})[last]


def _factor_and_offset(conv: Node, last: Node) -> tuple[Tensor, Tensor]:
    offset = _at(0.0, conv, last).flatten()
    return (_at(_FAR, conv, last).flatten() - offset) / _FAR, offset


def _is_affine(conv: Node, last: Node) -> bool:
    if _at(0.0, conv, last).shape != (1, shape_of(conv)[1], 1, 1):
        return False
    factor, offset = _factor_and_offset(conv, last)
    return is_close(_at(-0.3, conv, last).flatten(), offset - 0.3 * factor)
