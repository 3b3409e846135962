"""Simplifies the graph with onnxsim, which is trusted with neither this process nor the answers."""

import subprocess
import sys
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from vit_deploy import progress
from vit_deploy.artefact.metrics import relative_errors
from vit_deploy.errors import writing
from vit_deploy.graph.storage import Scratch, tensor_of
from vit_deploy.graph.trace import name_nodes

# Where it finds PyTorch and SymPy, onnxsim spends seconds importing them for features that are not used here.
_PROGRAM = "import sys; sys.modules.update(torch=None, sympy=None); import onnxsim; onnxsim.main()"
COMMAND = [sys.executable, "-c", _PROGRAM]
TIME_LIMIT_S = 120.0
_TOLERANCE = 1e-4


class _Failed(Exception):
    pass


def simplify(model: ir.Model, sample: NDArray[Any], scratch: Scratch) -> tuple[ir.Model, bool]:
    """The simplified graph and True, or the graph as it was and False."""
    try:
        simplified = _run_onnxsim(model, scratch)
        _check_unchanged(model, simplified, sample, scratch)
    except _Failed as failure:
        progress.note(f"onnxsim {failure}; keeping the unsimplified graph.")
        return model, False
    return simplified, True


def _run_onnxsim(model: ir.Model, scratch: Scratch) -> ir.Model:
    # onnxsim sees the weights as inputs. That is quick at any model size, and it cannot fold Q/DQ pairs away.
    skeleton = model.clone()
    weights = {}
    for name, value in list(skeleton.graph.initializers.items()):
        if value.dtype != ir.DataType.INT64 and tensor_of(value).size > 1:
            weights[name] = tensor_of(skeleton.graph.initializers.pop(name))
            value.const_value = None
            skeleton.graph.inputs.append(value)
    before, after = scratch.new_path(".onnx"), scratch.new_path(".onnx")
    try:
        with writing(scratch.folder):
            ir.save(skeleton, before)
        done = subprocess.run([*COMMAND, before, after], capture_output=True, timeout=TIME_LIMIT_S, check=False)
        if done.returncode:
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise _Failed(f"crashed with status {done.returncode} ({last_words or 'no message'})")
        try:
            simplified = ir.load(after)
        except Exception as error:
            raise _Failed(f"wrote no readable graph ({error})") from error
    except subprocess.TimeoutExpired as error:
        raise _Failed(f"did not finish in {TIME_LIMIT_S:.0f} s") from error
    finally:
        before.unlink(missing_ok=True)
        after.unlink(missing_ok=True)
    for value in list(simplified.graph.inputs):
        if value.name in weights:
            simplified.graph.inputs.remove(value)
            value.const_value = weights[value.name]
            simplified.graph.register_initializer(value)
    name_nodes(simplified)
    return simplified


def _check_unchanged(model: ir.Model, simplified: ir.Model, sample: NDArray[Any], scratch: Scratch) -> None:
    if not {node.domain for node in simplified.graph} <= {node.domain for node in model.graph}:
        raise _Failed("brought in non-standard operators")
    if any(output.dtype is None for node in simplified.graph for output in node.outputs if not node.domain):
        _restore_types(model, simplified)
    expected = scratch.open(model)(sample)
    try:
        actual = scratch.open(simplified)(sample)
    except Exception as error:
        raise _Failed(f"wrote a graph that does not run ({error})") from error
    for name, values in expected.items():
        if name not in actual or actual[name].shape != values.shape:
            raise _Failed(f"changed the shape of {name}")
        if relative_errors(actual[name], values).max() > _TOLERANCE:
            raise _Failed(f"changed {name}")


def _restore_types(model: ir.Model, simplified: ir.Model) -> None:
    """Shape inference stops at ONNX Runtime's own operators, but the trace knew every type."""
    known = {output.name: output for node in model.graph for output in node.outputs}
    for output in (output for node in simplified.graph for output in node.outputs):
        if output.dtype is None and output.name in known:
            output.type, output.shape = known[output.name].type, known[output.name].shape
