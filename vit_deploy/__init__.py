"""From a Vision Transformer checkpoint to a verified TensorRT engine, and the runtime that runs it.

The names in ``__all__`` are the whole public API; every submodule is private. The steps of an export are in
``pipeline/export/command.py``.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vit_deploy.errors import BadInput, CheckFailed, MachineLacks, VitDeployError

if TYPE_CHECKING:
    from vit_deploy.bulk.predict import predict
    from vit_deploy.pictures.plot import plot
    from vit_deploy.pipeline.bench import bench
    from vit_deploy.pipeline.build import build
    from vit_deploy.pipeline.export.command import export
    from vit_deploy.pipeline.tune.command import tune
    from vit_deploy.pipeline.verify import verify
    from vit_deploy.runtime.answers.boxes import Detections
    from vit_deploy.runtime.answers.classes import Prediction
    from vit_deploy.runtime.answers.maps import Segmentation
    from vit_deploy.runtime.loading import load
    from vit_deploy.runtime.model import Model

__version__ = "0.4.0"
__all__ = ["BadInput", "CheckFailed", "MachineLacks", "VitDeployError"]
__all__ += ["Detections", "Model", "Prediction", "Segmentation"]
__all__ += ["bench", "build", "export", "load", "plot", "predict", "tune", "verify"]

# Imported on first use, so that the command line starts fast and the runtime never meets PyTorch.
_MODULES = {
    "Model": "runtime.model",
    "Prediction": "runtime.answers.classes",
    "Detections": "runtime.answers.boxes",
    "Segmentation": "runtime.answers.maps",
    "load": "runtime.loading",
    "plot": "pictures.plot",
    "predict": "bulk.predict",
    **{verb: f"pipeline.{verb}" for verb in ("bench", "build", "verify")},
    **{verb: f"pipeline.{verb}.command" for verb in ("export", "tune")},
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vit_deploy' has no attribute {name!r}")
    return getattr(import_module(f"vit_deploy.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
