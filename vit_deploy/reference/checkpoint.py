"""A source, what was recognised in it, and the judge that every artefact is held to."""

import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.artefact.manifest import SourceCheck
from vit_deploy.artefact.outputs import Kind, OutputSpec
from vit_deploy.artefact.spec import FREE, Origin, Outputs, Preprocessing
from vit_deploy.errors import writing
from vit_deploy.reference.onednn import fast_products
from vit_deploy.reference.recognise import Recognised
from vit_deploy.reference.taps import block_outputs
from vit_deploy.reference.vit import ViT
from vit_deploy.sources.blame import quietly, summary
from vit_deploy.sources.source import Source
from vit_deploy.system.cpus import available_cpus
from vit_deploy.system.driver import driver_cuda
from vit_deploy.system.packages import install_command

_LARGE_BYTES = 1 << 30


class Judge(nn.Module):
    """The source's own module, called as the reference ViT is."""

    def __init__(self, source: Source, model: ViT, found: Recognised | None) -> None:
        super().__init__()
        self.module, self.vit, self.found = source.module, model, found

    def forward(self, pixel_values: Tensor, outputs: Outputs, taps: list[Tensor] | None = None) -> dict[str, Tensor]:
        """An output that the module lacks, such as another pooling, is made from the tokens of its own blocks."""
        derived = self.derived(outputs)
        with quietly():
            results = self.module(pixel_values) if set(outputs.names) - derived else {}
        if self.found and (derived or taps is not None):
            if self.module.preprocessing.sizes and not self.found.capture.has_free_sides:
                blocks = block_outputs(self.module, self.found.streams[1:], pixel_values)
            else:
                blocks = self.found.block_outputs(pixel_values)
            results |= {name: blocks[index][:, self.vit.arch.prefix_tokens :] for index, name in outputs.tapped.items()}
            if "embedding" in derived:
                results["embedding"] = self.vit.ends(blocks[-1], outputs)["embedding"]
            if taps is not None:
                taps += blocks
        return {name: results[name] for name in outputs.names}

    def derived(self, outputs: Outputs) -> set[str]:
        names = set(outputs.tapped.values())
        if not outputs.module and outputs.pool != self.vit.arch.pool:
            names.add("embedding")
        return names


@dataclass(frozen=True)
class Checkpoint:
    model: ViT  # what was recognised: FP32, on the CPU, in evaluation mode, with no gradients
    preprocessing: Preprocessing
    origin: Origin
    source_check: SourceCheck | None = None
    source: Source | None = None  # None only for a reference ViT that stands for itself, as in a benchmark
    found: Recognised | None = None  # None there too, and for another tool's graph

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names of `logits`, if that is a head."""
        logits = self.source.outputs.get("logits") if self.source else None
        return logits.labels if logits and logits.scoring else ()

    def specs(self, outputs: Outputs) -> dict[str, OutputSpec]:
        """Returns what each of these outputs means. Those that the source lacks are made from its blocks' tokens."""
        arch, own = self.model.arch, self.source.outputs if self.source else {}
        rows: dict[str, tuple[Kind, int]] = {
            "logits": ("classes", arch.classes or 0),
            "embedding": ("embedding", arch.projection or arch.width),
        }
        specs = {name: OutputSpec(name=name, shape=(width,), kind=kind) for name, (kind, width) in rows.items()}
        patches = FREE if self.preprocessing.sizes else arch.patches
        for name in ("tokens", *outputs.tapped.values()):
            specs[name] = OutputSpec(name=name, shape=(patches, arch.width), kind="tokens")
        return {name: own.get(name) or specs[name] for name in outputs.names}

    def answers(self, transformed: Tensor, outputs: Outputs) -> dict[str, Tensor]:
        """Returns the outputs for what the source's own transform made, with none of our handling of channels."""
        judge = self.original
        assert self.source is not None and isinstance(judge, Judge)
        with quietly(), fast_products():
            results = self.source.module.as_the_source_does(transformed)
        if derived := judge.derived(outputs):
            rgb = (
                transformed.flip(1)
                if self.preprocessing.order == "bgr"
                else transformed.expand(-1, self.preprocessing.input_channels, -1, -1)
            )
            results |= judge(rgb, replace(outputs, names=tuple(derived)))
        return {name: results[name] for name in outputs.names}

    @property
    def is_graph(self) -> bool:
        return self.source is not None and self.source.graph is not None

    @property
    def has_traced_outputs(self) -> bool:
        return self.is_graph or (self.found is not None and not self.found.has_ends)

    @cached_property
    def original(self) -> nn.Module:
        """What artefacts are judged against. It is called as `ViT` is."""
        return Judge(self.source, self.model, self.found) if self.source else self.model

    @cached_property
    def accelerated(self) -> tuple[nn.Module, torch.device]:
        """The original where it runs fastest, and that device: a copy on the GPU if one works there, or else itself."""
        device, cpu = torch_device(), torch.device("cpu")
        if device == cpu:
            return self.original, cpu
        try:
            moved = copy.deepcopy(self.original).to(device)
            with torch.no_grad(), quietly():
                if isinstance(moved, Judge):
                    moved.module(
                        torch.zeros(2, self.preprocessing.input_channels, *self.preprocessing.size, device=device)
                    )
        except Exception as error:  # the user's own code may raise anything
            progress.note(
                "The model cannot be moved to the GPU, so it judges on the CPU, which is slower. A tensor that is no "
                f"buffer, or a patched forward, stays behind. {summary(error)}"
            )
            return self.original, cpu
        return moved, device

    def leave_gpu(self) -> None:
        """Drops the original's copy on the GPU. It is made again if it is needed."""
        if "accelerated" in vars(self) and self.accelerated[0] is not self.original:
            del vars(self)["accelerated"]

    def page_out(self, folder: Path) -> None:
        """Moves a large model's weights to a nameless file, from which they come back if they are read again."""
        tensors = [*self.original.parameters(), *(self.found.capture.constants() if self.found else ())]
        sharing: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        wholes = [torch.empty(0, dtype=torch.uint8).set_(views[0].untyped_storage()) for views in sharing.values()]
        if (self.source and self.source.borrowed) or sum(map(len, wholes)) < _LARGE_BYTES:
            return
        with writing(folder), TemporaryFile(dir=folder) as file:
            starts = []
            for whole in wholes:
                starts.append(file.seek(-(-file.tell() // 64) * 64))  # aligned for any type
                file.write(whole.numpy().data)
            file.flush()
            mapped = np.memmap(file, np.uint8, "c")
        for views, whole, start in zip(sharing.values(), wholes, starts, strict=True):
            storage = torch.from_numpy(mapped[start : start + len(whole)]).untyped_storage()
            for view in views:
                view.data = view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())


@cache
def torch_device() -> torch.device:
    if torch.cuda.is_available():
        try:  # a GPU that this build has no kernels for still counts as available
            torch.ones(1, device="cuda").add(1).item()
            return torch.device("cuda")
        except RuntimeError as error:
            progress.note(f"PyTorch cannot use the GPU, so its steps run on the CPU: {str(error).splitlines()[0]}")
    elif (supported := driver_cuda()) and int((torch.version.cuda or "0").partition(".")[0]) > supported:
        progress.note(
            f"PyTorch is built for CUDA {torch.version.cuda} and the driver supports {supported}, so its steps run on "
            f"the CPU. Update the driver, or run: {install_command('export')}"
        )
    return torch.device("cpu")


def limit_threads() -> None:
    """PyTorch counts the machine's cores, not the container's share of them."""
    if torch.get_num_threads() > available_cpus():
        torch.set_num_threads(available_cpus())
