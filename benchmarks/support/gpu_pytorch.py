"""The stock network and ours in PyTorch FP16 under CUDA graphs: does less work mean less time on a GPU?

Both get PyTorch's fused attention and fused bias, as TensorRT would give them. Merging is PyTorch's own small kernels,
which TensorRT would partly fuse, so its share here is an upper bound.
"""

import copy
from collections import Counter
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile, record_function

from vit_deploy.artefact.layer_names import LINEARS
from vit_deploy.measure.timing import wall_ms
from vit_deploy.network.ends import PatchEmbed
from vit_deploy.network.layers import Linear, Scores, TokenState
from vit_deploy.network.merging import Merge
from vit_deploy.network.vit import Network
from vit_deploy.quantize.balance import FP8_HEADROOM
from vit_deploy.quantize.formats import FP8
from vit_deploy.reference import vit


class FusedScores(Scores):
    def attend(self, q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, None if bias is None else bias.to(q.dtype), scale=1.0)


class FusedLinear(Linear):
    def forward(self, x):
        return F.linear(x, self.weight.T, self.bias)


class MixedMerge(Merge):
    """Ranks in FP32 and multiplies in FP16, as the exported graph does."""

    def forward(self, x, state):
        scores, features = self.weigh(x.float(), state.sizes), self.describe(x).to(x.dtype)
        shares, sizes, *_ = self.choose(self.match(features, features.mT).float(), scores, state.sizes)
        return self.blend(shares.to(x.dtype), x), TokenState(sizes)


class HalfPatchEmbed(PatchEmbed):
    def scaled(self, pixels):
        return (pixels.half() - 128) * (1 / 128)


class Stock(nn.Module):
    """The reference ViT, from uint8 pixels."""

    def __init__(self, job):
        super().__init__()
        self.model, self.outputs = copy.deepcopy(job.checkpoint.model), job.outputs
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(getattr(job.checkpoint.preprocessing, name))[:, None, None])

    def forward(self, pixels):
        values = (pixels.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std
        return tuple(self.model(values, self.outputs).values())


def ours(job, schedule):
    network = Network(job.checkpoint, job.input, job.outputs).merged(schedule)
    variants = {Scores: FusedScores, Linear: FusedLinear, Merge: MixedMerge, PatchEmbed: HalfPatchEmbed}
    for module in network.modules():
        module.__class__ = variants.get(type(module), type(module))
    return network


def to_fp16(network, device):
    network.to(device, torch.float16)
    for module in network.modules():
        if isinstance(module, Merge):
            module.weigh.float()


class Fp8Linear(nn.Module):
    """With one fixed scale for the input and one for the weight, as in a plan."""

    def __init__(self, weight, bias, reach):
        super().__init__()
        for name, most in (("input_scale", FP8_HEADROOM * reach), ("weight_scale", weight.abs().max())):
            self.register_buffer(name, most.float() / FP8.weight_limit)
        self.register_buffer("weight", (weight / self.weight_scale).to(FP8.dtype).contiguous())  # [out, in]
        self.register_buffer("bias", bias.detach())

    def forward(self, x):
        codes = (x.flatten(0, -2) / self.input_scale).clamp(-FP8.weight_limit, FP8.weight_limit).to(FP8.dtype)
        scales = self.input_scale, F.ScalingType.TensorWise, self.weight_scale, F.ScalingType.TensorWise
        y = F.scaled_mm(codes, self.weight.T, *scales, bias=self.bias, output_dtype=x.dtype, use_fast_accum=True)
        return y.unflatten(0, x.shape[:-1])


@torch.no_grad()
def with_fp8_products(network, pixels):
    """Puts the four linear layers of each block in FP8, with scales from these pixels."""
    layers = {name: layer for name, layer in network.named_modules() if name.endswith(LINEARS)}
    reach = {}
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda layer, x: reach.update({layer: x[0].abs().max()}))
            )
        network(pixels)
    for name, layer in layers.items():
        weight = layer.weight.T if isinstance(layer, Linear) else layer.weight
        network.set_submodule(name, Fp8Linear(weight, layer.bias, reach[layer]))
    return network


@torch.inference_mode()
def timer(network, pixels):
    """What runs it once and returns the milliseconds: on a GPU, a replay of its CUDA graph between two events."""
    if not pixels.is_cuda:
        return wall_ms(torch.inference_mode()(lambda: network(pixels)))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        network(pixels)
    with torch.cuda.graph(graph, stream=side):
        network(pixels)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay():
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return replay


_PARTS = {Scores: "attention", vit.Attention: "attention", Merge: "merging", Linear: "linear", nn.Linear: "linear"}


@torch.inference_mode()
def shares(network, pixels):
    """Each part's share of the kernels' own time, by the profiler."""
    scopes = []
    with ExitStack() as hooks:
        for module in network.modules():
            if part := next((name for kind, name in _PARTS.items() if isinstance(module, kind)), None):

                def enter(*_, part=part):
                    scopes.append(ExitStack())
                    scopes[-1].enter_context(record_function(part))

                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(lambda *_: scopes.pop().close()))
        with profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] * pixels.is_cuda)]) as profiled:
            network(pixels)[0].cpu()
    times = Counter()
    for event in profiled.events():
        if event.device_type.name == "CPU" and event.name.startswith("aten::"):
            times[_part_of(event)] += event.self_device_time_total if pixels.is_cuda else event.self_cpu_time_total
    return {part: time / times.total() for part, time in times.most_common()}


def _part_of(event):
    while event is not None and event.name not in _PARTS.values():
        event = event.cpu_parent
    return event.name if event else "the rest"
