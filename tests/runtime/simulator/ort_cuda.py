"""onnxruntime-gpu's CUDA provider: the real CPU session, reading and writing simulated device memory."""

import weakref
from types import SimpleNamespace

from vit_deploy.runtime.backends.ort import require_onnxruntime

PROVIDER = "CUDAExecutionProvider"
OPTIONS = {"device_id", "use_tf32", "cudnn_conv_algo_search"}


class OrtValue:
    """An output in ONNX Runtime's own memory, which is free again as soon as nothing refers to it."""

    def __init__(self, device, gpu, values):
        self._shape, self._address = values.shape, device.allocate(values.nbytes, gpu)
        weakref.finalize(self, device.allocations.pop, self._address)

    def shape(self):
        return list(self._shape)

    def data_ptr(self):
        return self._address


class IOBinding:
    def __init__(self):
        self._inputs, self._outputs, self._values = {}, {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self._inputs[name] = buffer_ptr, shape, element_type

    def bind_output(self, name, device_type, device_id, element_type=None, shape=None, buffer_ptr=None):
        self._outputs[name] = buffer_ptr, shape, element_type
        self._values[name] = None

    def get_outputs(self):
        return list(self._values.values())


def install_cuda_provider(device, patch):
    onnxruntime = require_onnxruntime()
    device.cuda_libraries_load = True
    device.operators_without_kernel = set()

    class InferenceSession(onnxruntime.InferenceSession):
        def __init__(self, path_or_bytes, sess_options=None, providers=None, **options):
            self._on_gpu = providers is not None and providers[0][0] == PROVIDER
            if self._on_gpu:
                device.require(set(providers[0][1]) <= OPTIONS, "an unknown provider option")
                device.require(options.get("enable_fallback") == 0, "a failed run would be repeated on the CPU")
                providers = ["CPUExecutionProvider"]
            super().__init__(path_or_bytes, sess_options, providers, **options)

        def get_providers(self):
            return [PROVIDER] * (self._on_gpu and device.cuda_libraries_load) + super().get_providers()

        def get_provider_graph_assignment_info(self):
            nodes = [node for part in super().get_provider_graph_assignment_info() for node in part.get_nodes()]
            places = {True: "CPUExecutionProvider", False: PROVIDER}
            return [
                SimpleNamespace(ep_name=places[node.op_type in device.operators_without_kernel], get_nodes=[node].copy)
                for node in nodes
            ]

        def io_binding(self):
            return IOBinding() if self._on_gpu else super().io_binding()

        def run_with_iobinding(self, iobinding, run_options=None):
            """Runs at once, as on a stream of its own that knows nothing of the caller's."""
            if not self._on_gpu:
                return super().run_with_iobinding(iobinding, run_options)
            if device.fails("run_with_iobinding"):
                raise RuntimeError("Failed to allocate memory for requested buffer")
            with device.lock:
                inputs = {name: device.array(*place) for name, place in iobinding._inputs.items()}
                results = self.run(list(iobinding._outputs), inputs)
                for (name, place), values in zip(iobinding._outputs.items(), results, strict=True):
                    if place[0] is None:  # what one run allocates stays bound for the next
                        value = iobinding._values[name] = iobinding._values[name] or OrtValue(device, 0, values)
                        place = value.data_ptr(), value.shape(), values.dtype
                    device.require(tuple(place[1]) == values.shape, "an output is bound with the wrong shape")
                    device.array(*place)[...] = values
            return None

    available = [PROVIDER, *onnxruntime.get_available_providers()]
    patch.setattr(onnxruntime, "InferenceSession", InferenceSession)
    patch.setattr(onnxruntime, "get_available_providers", lambda: available)
    patch.setattr(onnxruntime, "preload_dlls", lambda: None)
