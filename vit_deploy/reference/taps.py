"""Overhears a source's tokens with hooks on its layers, at a size that its capture was not made for."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor
from torch.fx import Node

from vit_deploy.reference.blocks import batch_first
from vit_deploy.reference.calls import Unrecognised
from vit_deploy.reference.capture import path_of, varies
from vit_deploy.sources.any_size import module_at
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.sizes import ONE_SIZE, spelt
from vit_deploy.sources.source import SourceModule


class _Heard(Exception):
    """Ends a run whose remaining layers are not needed."""


def tokens_read(module: SourceModule, node: Node, pixel_values: Tensor) -> Tensor:
    """Returns a node's tokens as the first layer that reads them is given them. The later layers do not run."""
    size, heard = (pixel_values.shape[2], pixel_values.shape[3]), list[Any]()

    def stop(_: object, inputs: tuple[Any, ...]) -> None:
        heard.extend(inputs[:1])
        raise _Heard

    with blaming(module.module, f"run at {spelt(size)}", ONE_SIZE), quietly(), suppress(_Heard):
        sized = module_at(module, size)
        with sized.get_submodule(path_of(min(filter(varies, node.users)))).register_forward_pre_hook(stop):
            sized(pixel_values)
    if not heard or not isinstance(heard[0], Tensor) or heard[0].ndim != 3:
        raise Unrecognised("no layer of its own is given the tokens that enter its blocks")
    return batch_first(heard[0], node)


def block_outputs(module: SourceModule, streams: Sequence[Node], pixel_values: Tensor) -> list[Tensor]:
    """Returns the tokens that leave each block, as the layer that makes them returns them."""
    sized, heard = module_at(module, (pixel_values.shape[2], pixel_values.shape[3])), []

    def keep(_: object, __: object, result: Any) -> None:
        heard.append(result if isinstance(result, Tensor) else result[0])

    with ExitStack() as hooks, quietly():
        for path in dict.fromkeys(map(path_of, streams)):
            hooks.enter_context(sized.get_submodule(path).register_forward_hook(keep))
        sized(pixel_values)
    if len(heard) != len(streams):
        raise Unrecognised("its blocks are not layers of their own")
    return [batch_first(tokens, stream) for tokens, stream in zip(heard, streams, strict=True)]
