"""The PyTorch original as a contender: on the artefact's own device, and in FP16 on a GPU."""

import copy
from collections.abc import Callable
from functools import partial

import torch

from vit_deploy.accuracy.check import Pixels
from vit_deploy.artefact.spec import Outputs
from vit_deploy.errors import MachineLacks
from vit_deploy.images import read_batch
from vit_deploy.images.sizes import Size
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.checkpoint import Checkpoint, torch_device
from vit_deploy.sources.any_size import plain_module_at
from vit_deploy.sources.blame import quietly, summary


def placement(gpu: int | None) -> tuple[torch.device, torch.dtype]:
    if gpu is None:
        return torch.device("cpu"), torch.float32
    if torch_device().type != "cuda":
        raise MachineLacks("This build of PyTorch cannot use the GPU.")
    return torch.device("cuda", gpu), torch.float16


class Original:
    """The source's own forward pass. What the judge adds to it, such as another pooling, is not timed."""

    def __init__(self, checkpoint: Checkpoint, outputs: Outputs, gpu: int | None, size: Size | None = None) -> None:
        size = size or checkpoint.preprocessing.size
        self._device, self._dtype = placement(gpu)
        self._preprocessing = checkpoint.preprocessing
        # The module's own tokens stand for a block's, so that as much is copied to the host.
        self._names = ["tokens" if name in outputs.tapped.values() else name for name in outputs.names]
        self.description = f"PyTorch {torch.__version__}, {'FP32 on the CPU' if gpu is None else 'FP16 on the GPU'}"
        try:
            with quietly():  # a library warns on its first call
                module = plain_module_at(checkpoint.source.module, size) if checkpoint.source else checkpoint.model
                module = module if gpu is None else copy.deepcopy(module).to(self._device, self._dtype)
                self._forward = module if checkpoint.source else partial(module, outputs=outputs)
                self.on(read_batch(PHOTOS[0], self._preprocessing.at(size)))()
        except Exception as error:  # the user's own code may raise anything
            raise MachineLacks(f"The original does not run in {self.description}. {summary(error)}") from error

    def on(self, pixels: Pixels) -> Callable[[], object]:
        """Like the artefact's run, it starts from pixels in ordinary memory and ends with outputs on the host."""
        batch = torch.from_numpy(pixels)
        pinned = batch.pin_memory() if self._device.type == "cuda" else None
        mean, std = (
            torch.tensor(values, device=self._device, dtype=self._dtype)[:, None, None] * 255
            for values in (self._preprocessing.mean, self._preprocessing.std)
        )

        @torch.inference_mode()
        def run() -> object:
            staged = batch if pinned is None else pinned.copy_(batch).to(self._device, non_blocking=True)
            results = self._forward(((staged.permute(0, 3, 1, 2).to(self._dtype) - mean) / std).contiguous())
            wanted = [results[name] for name in self._names if name in results] or results.values()
            return [output.cpu() for output in wanted]

        return run
