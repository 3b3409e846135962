"""Rounds weights so that each row's error is made up for by the rows rounded after it.

This is GPTQ (Frantar et al., 2022) in the form that needs one Cholesky factorisation and no inverse.
"""

import torch
from torch import Tensor

from vit_deploy.quantize.formats import Format

_DAMPING = 0.1  # of the mean variance: keeps the compensation from fitting the calibration images' accidents
_BLOCK = 64


def round_weights(weight: Tensor, scale: Tensor, covariance: Tensor, format: Format) -> Tensor:
    """Returns codes [in, out], for one scale per output and for inputs with this covariance."""
    order = covariance.diagonal().argsort(descending=True, stable=True)  # the loudest inputs have the most helpers
    feedback = _feedback(covariance, order)
    exact = weight[order] / scale
    codes, errors = torch.empty_like(exact), torch.empty_like(exact)
    for start in range(0, len(exact), _BLOCK):
        end = min(start + _BLOCK, len(exact))
        wanted = torch.addmm(exact[start:end], feedback[start:end, :start], errors[:start])
        for row in range(start, end):
            codes[row] = format.round_weights(wanted[row - start] + feedback[row, start:row] @ errors[start:row])
            errors[row] = exact[row] - codes[row]
    return codes[order.argsort()].to(format.dtype)


def _feedback(covariance: Tensor, order: Tensor) -> Tensor:
    """Lower triangular: how much of each earlier row's error a row takes over."""
    backwards = order.flip(0)
    damped = covariance.index_select(0, backwards).index_select(1, backwards)  # four times as fast as indexing
    damped /= damped.diagonal().mean().clamp(min=1e-30)
    damped.diagonal().add_(_DAMPING)
    factor = torch.linalg.cholesky(damped)
    return (factor / factor.diagonal()).flip(0, 1).T.contiguous()
