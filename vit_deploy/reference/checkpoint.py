"""A loaded model with everything that belongs to it."""

import copy
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.artefact.manifest import SourceCheck
from vit_deploy.artefact.spec import Preprocessing, Source
from vit_deploy.errors import writing
from vit_deploy.reference.vit import ViT
from vit_deploy.system.cpus import available_cpus
from vit_deploy.system.driver import driver_cuda
from vit_deploy.system.packages import install_command

if TYPE_CHECKING:
    from vit_deploy.reference.own_module import OwnModule

_LARGE_BYTES = 1 << 30


@dataclass(frozen=True)
class Checkpoint:
    model: ViT  # FP32, on the CPU, in evaluation mode, with no gradients
    preprocessing: Preprocessing
    labels: tuple[str, ...]  # one per class; empty without a head
    source: Source
    source_check: SourceCheck | None = None
    grey: bool = False  # the source takes one channel, which `model` makes of three
    own: "OwnModule | None" = None  # the user's module, whose backbone `model` is

    @property
    def original(self) -> nn.Module:
        """What artefacts are judged against. It is called as `ViT` is."""
        return self.own.judge if self.own else self.model

    @cached_property
    def accelerated(self) -> nn.Module:
        """The original on `torch_device()`: itself, or one copy on the GPU."""
        return self.original if torch_device().type == "cpu" else copy.deepcopy(self.original).to(torch_device())

    def page_out(self, folder: Path) -> None:
        """Moves a large model's weights to a nameless file, from which they come back if they are read again."""
        weights = list(self.model.parameters())
        if sum(weight.nbytes for weight in weights) < _LARGE_BYTES:
            return
        with writing(folder), TemporaryFile(dir=folder) as file:
            file.writelines(weight.contiguous().numpy().data for weight in weights)
            file.flush()
            mapped = torch.from_numpy(np.memmap(file, np.float32, "c"))
        for weight, values in zip(weights, mapped.split([weight.numel() for weight in weights]), strict=True):
            weight.data = values.view(weight.shape)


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


def normalise(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """uint8 [batch, height, width, 3] to the float32 [batch, 3, height, width] that the reference takes."""
    mean, std = (torch.tensor(values, device=pixels.device) for values in (preprocessing.mean, preprocessing.std))
    return ((pixels.float() / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
