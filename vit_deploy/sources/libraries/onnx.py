"""Another tool's ONNX file as a module, so that it judges its own export as any model does."""

import hashlib
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from vit_deploy.artefact.manifest import manifest_path
from vit_deploy.artefact.spec import OUTPUT_NAMES
from vit_deploy.engine.cache import hash_foreign_graph
from vit_deploy.engine.shapes import require_one_input
from vit_deploy.errors import BadInput
from vit_deploy.runtime.backends import ort
from vit_deploy.sources.last_operation import MadeBy, after
from vit_deploy.sources.repository import NotFound

# For each operator, the first of its inputs whose values decide the shape of its result.
_SHAPING = dict.fromkeys(("NonZero", "Unique", "NonMaxSuppression", "Range", "ConstantOfShape"), 0)
_SHAPING |= dict.fromkeys(("Compress", "Slice", "TopK", "Reshape", "Expand", "Tile", "Resize", "Split"), 1)


class OnnxModule(nn.Module):
    """Runs the file on ONNX Runtime's CPU provider. A lone output with a name that is not ours is a bare tensor."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.file_name = path.expanduser().absolute(), path.name
        if not self.path.is_file():
            raise NotFound(f"There is no file {path}.")
        if manifest_path(self.path).exists():
            raise BadInput(f"{path} is an export already, with a manifest.\nExport the model that it was made from.")
        self._session = ort.session(self.path)
        require_one_input(path, [tensor.name for tensor in self._session.get_inputs()])
        (self._input,), cure = self._session.get_inputs(), "Export it again, or give `model` its module."
        if self._input.type != "tensor(float)" or len(self._input.shape) != 4 or self._input.shape[3] == 3:
            found = f"{self._input.type} {self._input.shape}"
            raise BadInput(f"{path} must take float32 [batch, channels, height, width], and takes {found}.\n{cure}")
        if isinstance(batch := self._input.shape[0], int) and batch > 1:
            raise BadInput(f"{path} has a fixed batch of {batch}. Its batch must be dynamic, or 1.\n{cure}")
        self.takes_one_image = batch == 1
        self.channels: int = channels if isinstance(channels := self._input.shape[1], int) else 3
        self.made_by = _follow_the_image(self.path, self._input.name)
        digest = hashlib.sha256(hash_foreign_graph(self.path).encode()).digest()
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8))  # stands for its weights
        self.eval()

    def __deepcopy__(self, memo: object) -> "OnnxModule":
        """Returns this one, as a session can neither change nor be copied."""
        return self

    def forward(self, pixel_values: Tensor) -> Tensor | dict[str, Tensor]:
        pieces = pixel_values.split(1) if self.takes_one_image else [pixel_values]
        runs = [self._session.run(None, {self._input.name: piece.cpu().numpy()}) for piece in pieces]
        outputs = {
            output.name: torch.cat([torch.tensor(run[index], device=pixel_values.device) for run in runs])
            for index, output in enumerate(self._session.get_outputs())
        }
        is_bare = len(outputs) == 1 and min(outputs) not in OUTPUT_NAMES
        return outputs[min(outputs)] if is_bare else outputs


def _follow_the_image(path: Path, input: str) -> list[MadeBy | None]:
    """Returns what makes each output. It refuses a graph in which the image's content decides a shape."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path, format="protobuf", load_external_data=False)).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.value_info, *graph.output)}
    made_by: dict[str, MadeBy | None] = {input: None}
    for node in graph.node:
        inputs = [made_by[name] for name in node.input if name in made_by]
        if not inputs or node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in _SHAPING and any(name in made_by for name in node.input[_SHAPING[node.op_type] :]):
            raise BadInput(
                f"{path} has a {node.op_type} node whose result is longer for some images than for others, and an "
                "export's outputs have one shape.\nExport the graph without its filtering, and filter the answers."
            )
        for name in node.output:
            is_row = node.op_type == "Gemm" or all(side.dim_value == 1 for side in list(shapes.get(name, ()))[2:])
            made_by[name] = after(node.op_type, inputs, is_row=is_row)
    return [made_by.get(output.name) for output in graph.output]
