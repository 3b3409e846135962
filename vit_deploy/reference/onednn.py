"""Large FP32 products on oneDNN, where that is faster than PyTorch's own choice."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from vit_deploy.system.cpus import is_amd_with_avx512

_LINEARS = (F.linear, torch.ops.aten.linear.default)
# Below these, the copies to and from oneDNN take more time than it saves.
_FEWEST_WEIGHTS, _FEWEST_ROWS = 384 * 384, 64


def fast_products() -> AbstractContextManager[Any]:
    """PyTorch's MKL leaves AVX-512 unused on an AMD CPU, which halves its speed on Zen 5. The sums stay in FP32."""
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return _OnOneDnn() if is_on and is_amd_with_avx512() else nullcontext()


class _OnOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (types or kwargs):
            if func in _LINEARS and _gains(*args):
                return _linear(*args)
            if func is Tensor.matmul and _gains(*args):
                return _linear(args[0], args[1].T)
        return func(*args, **(kwargs or {}))


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        weight.ndim == 2
        and weight.numel() >= _FEWEST_WEIGHTS
        and x.shape[:-1].numel() >= _FEWEST_ROWS
        and (bias is None or bias.shape == weight.shape[:1])
        and all(each.is_cpu and each.dtype == torch.float32 and each.layout == torch.strided for each in tensors)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.flatten(0, -2).to_mkldnn(), weight, bias).to_dense().unflatten(0, x.shape[:-1])
