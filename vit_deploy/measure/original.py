"""The PyTorch original as a contender: on the artefact's own device, and in FP16 on a GPU."""

import copy
from collections.abc import Callable

import torch

from vit_deploy.accuracy.check import Pixels
from vit_deploy.artefact.spec import Outputs
from vit_deploy.errors import MachineLacks
from vit_deploy.reference.checkpoint import Checkpoint, torch_device


class Original:
    def __init__(self, checkpoint: Checkpoint, outputs: Outputs, gpu: int | None) -> None:
        if gpu is not None and torch_device().type != "cuda":
            raise MachineLacks("This build of PyTorch cannot use the GPU.")
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._dtype = torch.float32 if gpu is None else torch.float16
        self._model = (
            checkpoint.original if gpu is None else copy.deepcopy(checkpoint.original).to(self._device, self._dtype)
        )
        self._preprocessing, self._outputs = checkpoint.preprocessing, outputs
        self.description = f"PyTorch {torch.__version__}, {'FP32 on the CPU' if gpu is None else 'FP16 on the GPU'}"

    def on(self, pixels: Pixels) -> Callable[[], object]:
        """Like the artefact's run, it starts from uint8 pixels in ordinary memory and ends with outputs on the host."""
        batch = torch.from_numpy(pixels)
        pinned = batch.pin_memory() if self._device.type == "cuda" else None
        mean, std = (
            torch.tensor(values, device=self._device, dtype=self._dtype)[:, None, None] * 255
            for values in (self._preprocessing.mean, self._preprocessing.std)
        )

        @torch.inference_mode()
        def run() -> object:
            staged = batch if pinned is None else pinned.copy_(batch).to(self._device, non_blocking=True)
            values = ((staged.permute(0, 3, 1, 2).to(self._dtype) - mean) / std).contiguous()
            return [output.cpu() for output in self._model(values, self._outputs).values()]

        return run
