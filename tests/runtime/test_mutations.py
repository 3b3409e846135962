"""The backend suite must notice when any one wait, status check, device selection or owner is taken out."""

import ast
import inspect
import types

import pytest

from tests.runtime import test_backends, test_faults, test_gpu_images
from tests.runtime.rigs import open_rig, simulator
from vit_deploy.engine import cuda, library
from vit_deploy.runtime.backends import ort_cuda, tensorrt
from vit_deploy.runtime.gpu import backend as gpu
from vit_deploy.runtime.gpu import images as gpu_images
from vit_deploy.runtime.gpu import interchange, jpeg, lanes

pytestmark = pytest.mark.cuda

SUITE = (
    test_backends.test_every_batch_size_gets_its_own_rows,
    test_backends.test_gpu_tensors_in_and_out,
    test_backends.test_the_array_interface_is_waited_for,
    test_backends.test_a_consumer_keeps_an_output_alive,
    test_backends.test_each_kind_of_call_works_from_a_fresh_thread,
    test_faults.test_an_exported_copy_is_held_until_it_has_been_read,
    test_faults.test_every_failed_call_is_reported_and_survived,
)
ORDERING = ("cudaStreamSynchronize", "cudaStreamWaitEvent", ".synchronize()", "lane.wait_for(")
OWNERS = ("owner=view", "owner=self._memory")
STATUS_TESTS = ("int(status)", "result is None or result is False")


def without(node):
    """What replaces one of those; None for any other node."""
    if isinstance(node, ast.Expr) and any(name in ast.unparse(node) for name in ORDERING):
        return ast.Pass()
    if isinstance(node, ast.If) and ast.unparse(node.test) in STATUS_TESTS:
        return ast.Pass()
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".checked"):
        return node.args[0]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("cuda.on"):
        return ast.parse("memoryview(b'')", mode="eval").body  # a context manager that does nothing
    if isinstance(node, ast.keyword) and ast.unparse(node) in OWNERS:
        return ast.keyword(node.arg, ast.Constant(None))
    return None


def mutations():
    for module in (cuda, library, gpu, gpu_images, interchange, jpeg, lanes, ort_cuda, tensorrt):
        for owner in ast.parse(inspect.getsource(module)).body:
            for method in owner.body if isinstance(owner, ast.ClassDef) else [owner]:
                sites = [node for node in ast.walk(method) if without(node)]
                for index, node in enumerate(sites):
                    name = f"{owner.name}.{method.name}-{index}"
                    yield pytest.param(module, owner.name, method.name, (node.lineno, node.col_offset), id=name)


def mutated_code(module, owner, method, position):
    class Remover(ast.NodeTransformer):
        def visit(self, node):
            if (getattr(node, "lineno", 0), getattr(node, "col_offset", 0)) == position and without(node):
                return ast.copy_location(without(node), node)
            return self.generic_visit(node)

    tree = ast.fix_missing_locations(Remover().visit(ast.parse(inspect.getsource(module))))
    code = compile(tree, module.__file__, "exec")
    for name in dict.fromkeys((owner, method)):
        code = next(each for each in code.co_consts if isinstance(each, types.CodeType) and each.co_name == name)
    return code


def run_suite(backend, graph):
    for test in SUITE:
        with open_rig(f"simulated-{backend}", graph) as rig:
            test(rig)


def run_with_images(graph, monkeypatch):
    with open_rig("simulated-tensorrt", graph) as rig:
        decoding = test_gpu_images.decode_on_the_cpu(rig, monkeypatch)
        test_gpu_images.test_each_kind_of_call_works_from_a_fresh_thread(decoding)
        test_gpu_images.test_a_kept_error_keeps_no_decoded_image_beyond_its_stream(decoding, "cudaStreamSynchronize")


def replace_code(monkeypatch, module, owner, method, position):
    function = inspect.unwrap(vars(module if owner == method else getattr(module, owner))[method])
    monkeypatch.setattr(function, "__code__", mutated_code(module, owner, method, position))


@pytest.mark.slow
def test_the_suite_passes_when_the_same_methods_are_recompiled_whole(graph, monkeypatch):
    methods = {mutation.values[:3] for mutation in mutations()}
    assert {"call", "checked", "synchronize", "enqueue", "borrow"} <= (names := {each[2] for each in methods})
    assert {"lane", "run_on_device", "_fill", "close", "_free", "_from_dlpack", "__dlpack__"} <= names
    for method in methods:
        replace_code(monkeypatch, *method, position=None)
    for backend in ("tensorrt", "rtx", "cuda"):
        run_suite(backend, graph)
    run_with_images(graph, monkeypatch)


@pytest.mark.parametrize(("module", "owner", "method", "position"), list(mutations()))
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_the_suite_fails_without(module, owner, method, position, graph, monkeypatch):
    simulator()
    from tests.runtime.simulator.device import Violation

    replace_code(monkeypatch, module, owner, method, position)
    with pytest.raises((Exception, Violation)):
        if module in (gpu_images, jpeg):
            run_with_images(graph, monkeypatch)
        else:
            run_suite("cuda" if module is ort_cuda else "rtx" if owner == "_CompiledKernels" else "tensorrt", graph)
