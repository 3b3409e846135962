"""Watches the float network on real images: what each layer reads, and how much its output matters.

"Matters" comes from one backward pass per image, of a random direction at right angles to the output. Along it, the
squared change of the output estimates 1 - cosine, so every estimate here is in the units of the accuracy budget.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, cycle
from pathlib import Path

import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.accuracy.check import full_fp32
from vit_deploy.accuracy.images import Pixels
from vit_deploy.images import read_batch, stream_batches, to_model_input
from vit_deploy.images.sizes import Size
from vit_deploy.network.convolutions import Conv, FeatureMap
from vit_deploy.network.vit import Network
from vit_deploy.network.work import stock_work
from vit_deploy.sources.sizes import proof_sizes, size_in_turn

# Gets a layer's input, output and output gradient, each [image, token, channel], and then its other inputs. The
# input of a convolution or a feature map is left as it is.
Observer = Callable[..., None]

_GRADIENT_IMAGES = 48  # moments settle soon and cost three times as much as extremes, which keep growing
_GRADIENT_PIXELS, _FEWEST_GRADIENT_IMAGES = _GRADIENT_IMAGES * 256**2, 12  # larger images settle them in fewer
_IMAGES_AT_EACH_SIZE = 2
_TAIL = 16  # images whose extremes are kept, for each channel
_AT_REST = 0.005  # an input this close to zero is not changed by rounding in any way that matters
_ACTIVATION_BYTES = 1 << 30
_WORK_PER_BYTE = 32  # multiply-adds for each byte of activations, as in a narrow transformer
_BAND = 384


class Statistics:
    """One layer's running sums. Their size does not depend on the number of images."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self.images = self.tokens = 0  # the second in all those images
        # [channel, tail]: each image's own extreme, the most extreme first.
        self.highest = self.lowest = torch.empty(inputs, 0, device=device)
        self.sensitivity = torch.zeros(outputs, device=device)  # the error from unit noise in an output of every token
        self._weight = 0.0
        self._origin = torch.zeros(inputs, device=device)
        self._sum = torch.zeros(inputs, device=device)
        self._active = torch.zeros(inputs, device=device)
        self._products = torch.zeros(inputs, inputs, device=device)

    def add_extremes(self, x: Tensor) -> None:
        self.images, self.tokens = self.images + len(x), self.tokens + len(x) * x.shape[1]
        tail = min(_TAIL, self.images)
        self.highest = torch.cat([self.highest, x.amax(1).T], dim=1).topk(tail).values
        self.lowest = torch.cat([self.lowest, x.amin(1).T], dim=1).topk(tail, largest=False).values

    def add(self, x: Tensor, gradient: Tensor) -> None:
        if not self.images:
            self._origin = x.mean((0, 1))  # sums about a near-mean keep FP32 from cancelling
        self.add_extremes(x)
        squared = gradient.flatten(0, 1).square()
        self.sensitivity += (squared.sum(0) - len(x) * self.sensitivity) / self.images
        # Only the half of the tokens that matter most go into the moments. The floor tempers a noisy gradient.
        importance, rows = squared.sum(1).topk(max(len(x), len(squared) // 2))
        weights = 1 + importance / importance.mean().clamp(min=1e-30)
        chosen = x.flatten(0, 1)[rows]
        centred = chosen - self._origin
        self._weight += float(weights.sum())
        self._sum += weights @ centred
        self._active += weights @ (chosen.abs() > _AT_REST).float()
        weighted = (centred * weights[:, None]).T
        for start in range(0, len(weighted), _BAND):  # they are symmetric, so only the upper triangle is summed
            band = slice(start, start + _BAND)
            self._products[band, start:].addmm_(weighted[band], centred[:, start:])

    def divide(self, divisor: Tensor) -> None:
        """Makes them those of a feature map whose channels are divided by this."""
        self.highest, self.lowest = self.highest / divisor[:, None], self.lowest / divisor[:, None]
        self._origin, self._sum = self._origin / divisor, self._sum / divisor
        self._products = self._products / divisor / divisor[:, None]
        self.sensitivity = self.sensitivity * divisor.square()

    @property
    def has_gradient(self) -> bool:
        """A layer that only chooses, as the scores of a top-k do, has none."""
        return self._weight > 0

    @property
    def mean(self) -> Tensor:
        return self._origin + self._sum / self._weight

    @property
    def active_share(self) -> Tensor:
        return self._active / self._weight

    @property
    def variance(self) -> Tensor:
        return (self._products.diagonal() / self._weight - (self._sum / self._weight).square()).clamp(min=0)

    def covariance(self) -> Tensor:
        offset = self._sum / self._weight
        products = self._products.triu(1).T.contiguous().add_(self._products.triu()).div_(self._weight)
        return products.addr_(offset, offset, alpha=-1)


def gather(network: Network, layers: Mapping[str, nn.Module], paths: Sequence[Path]) -> dict[str, Statistics]:
    """The layers are linear ones and feature maps."""
    statistics = {name: Statistics(*_widths(layer), device=network.device) for name, layer in layers.items()}

    def see(name: str, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        statistics[name].add(y if isinstance(layers[name], FeatureMap) else x, gradient)

    observers = {layer: partial(see, name) for name, layer in layers.items()}
    count = min(
        max(_GRADIENT_PIXELS // math.prod(network.preprocessing.size), _FEWEST_GRADIENT_IMAGES), _GRADIENT_IMAGES
    )
    observe(network, observers, paths[:count], "Calibrating", exactly=False)

    def see_extremes(found: Statistics, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        found.add_extremes(_by_image(inputs[0], layer, len(batch)))

    with ExitStack() as hooks, torch.no_grad(), full_fp32(but_bf16_products=True):
        for name, found in statistics.items():
            hooks.enter_context(layers[name].register_forward_pre_hook(partial(see_extremes, found)))
        remaining = _batches(network, paths[count:], "Calibrating on the remaining images")
        for batch in chain(remaining, _across_the_range(network, paths)):
            network(batch)
    return statistics


def observe(
    network: Network,
    observers: Mapping[nn.Module, Observer],
    paths: Sequence[Path],
    description: str,
    *,
    exactly: bool = True,
) -> None:
    def on_forward(observer: Observer, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        (first, *others), y = inputs, output.detach()
        x = first.detach() if isinstance(first, Tensor) else torch.cat(first, dim=2).detach()
        by_image = partial(_by_image, layer=layer, images=len(batch))
        if output.requires_grad:
            seen = x if isinstance(layer, Conv | FeatureMap) else by_image(x)
            output.register_hook(lambda gradient: observer(seen, by_image(y), by_image(gradient), *others))

    if not observers:
        return
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as hooks, torch.enable_grad(), full_fp32(but_bf16_products=not exactly):
        for layer, observer in observers.items():
            hooks.enter_context(layer.register_forward_hook(partial(on_forward, observer)))
        for batch in _batches(network, paths, description):
            probes = [_probe(guide.flatten(1), generator) for guide in network.guides(batch)]
            torch.stack(probes).sum().backward()
            del probes  # or their hooks would hold this batch's activations through the next one


def first_order_error(error: Tensor, gradient: Tensor) -> float:
    """Returns the 1 - cosine that this error in a layer's output adds, summed over the images."""
    by_token = (error * gradient).sum(2)
    # Summing an image's tokens first sees errors that push them all one way; the other estimate is steadier.
    return float(by_token.sum(1).square().sum() + by_token.square().sum()) / 2


def _widths(layer: nn.Module) -> tuple[int, int]:
    inputs, outputs = (layer.channels,) * 2 if isinstance(layer, FeatureMap) else layer.get_buffer("weight").shape
    return inputs, outputs


def _by_image(values: Tensor, layer: nn.Module, images: int) -> Tensor:
    """A traced layer may see an image as a grid or as several windows, which are all its tokens here."""
    values = values.movedim(1, -1) if isinstance(layer, Conv | FeatureMap) else values
    return values.reshape(images, -1, values.shape[-1])


def _batches(network: Network, paths: Sequence[Path], description: str) -> Iterator[Tensor]:
    if not paths:
        return
    preprocessing = network.preprocessing
    at_once = (
        1
        if preprocessing.sizes
        else max(1, min(3, _ACTIVATION_BYTES // _activation_bytes(network, preprocessing.size)))
    )
    sizes = [size for size in proof_sizes(preprocessing) if _activation_bytes(network, size) <= _ACTIVATION_BYTES]
    with progress.task(description, len(paths)) as advance:
        for index, pixels in enumerate(stream_batches(paths, preprocessing, at_once)):
            size = size_in_turn(index, sizes)
            yield _as_input(network, read_batch(paths[index], preprocessing.at(size)) if size else pixels)
            advance(len(pixels))


def _across_the_range(network: Network, paths: Sequence[Path]) -> Iterator[Tensor]:
    """Extremes need no gradients, so they are also taken at the sizes that are too large for those."""
    sizes = proof_sizes(network.preprocessing) * _IMAGES_AT_EACH_SIZE
    for size, path in zip(
        progress.track(sizes, "Calibrating across the range of sizes") if sizes else (), cycle(paths)
    ):
        yield _as_input(network, read_batch(path, network.preprocessing.at(size)))


def _as_input(network: Network, pixels: Pixels) -> Tensor:
    return torch.from_numpy(to_model_input(pixels, network.preprocessing, network.input)).to(network.device)


def _activation_bytes(network: Network, size: Size) -> int:
    """Returns about what one image's backward pass holds."""
    arch = network.arch
    growth = math.prod(size) / math.prod(arch.image_size)
    tokens = arch.tokens * growth
    in_blocks = 4 * arch.depth * tokens * (30 * arch.width + 2 * arch.heads * tokens)
    return int(in_blocks or growth * stock_work(arch) / _WORK_PER_BYTE + 1)


def _probe(output: Tensor, generator: torch.Generator) -> Tensor:
    direction = torch.randn(output.shape, generator=generator).to(output.device)
    return (nn.functional.normalize(output, dim=1) * direction).sum() / 2**0.5
