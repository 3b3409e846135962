"""The ways in which a saved graph can be made safer for TensorRT, and the graph that each choice of them gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from vit_deploy.artefact.layer_names import ATTENTION, in_block
from vit_deploy.artefact.precisions import FLOAT32
from vit_deploy.graph.accumulation import attention_layers, attention_softmaxes
from vit_deploy.graph.dequantize import dequantize
from vit_deploy.graph.gathers import gather_samples, sampling_layers
from vit_deploy.graph.narrow import widen
from vit_deploy.graph.products import work_by_layer
from vit_deploy.graph.trace import layer_of, name_nodes
from vit_deploy.network.work import layer_work, share_of_work
from vit_deploy.pipeline.export import steps
from vit_deploy.quantize.calibration import projection_after, with_dependants

Form = Literal["fp16", "fp32", "gathers"]


@dataclass(frozen=True)
class Change:
    form: Form
    layers: tuple[str, ...]


class SaferForms:
    """They are made from the finished graph, so none needs another calibration or trace."""

    def __init__(self, saved: steps.Saved, graph: ir.Model) -> None:
        self._saved, self._graph, job = saved, graph, saved.job
        precisions = saved.manifest.layer_precisions
        self._layers = list(dict.fromkeys(map(layer_of, graph.graph)))
        is_quantized = job.precision.quantized_type is not None
        self._in_8_bits = [name for name in self._layers if is_quantized and precisions[name] == job.precision.name]
        self._narrow = [name for name in self._layers if precisions[name] != FLOAT32.precision]

    def kinds(self) -> list[list[Change]]:
        """Returns the changes kind by kind, from the kind that costs the least speed to the one that costs most."""
        job = self._saved.job
        in_8_bits = [name for name in self._in_8_bits if name.endswith(ATTENTION)]
        softmaxes = attention_softmaxes(self._graph, ir.DataType[job.float_type.onnx_type])
        attention = {*map(attention_layers, softmaxes), *((name,) for name in in_8_bits)}
        attention_in_order = sorted(attention, key=lambda layers: self._layers.index(layers[0]))
        may_widen = job.float_type.is_narrow and job.has_fp32_products
        work = work_by_layer(self._graph)
        return [
            [Change("fp16", (name,)) for name in in_8_bits],
            # From 11.3 on, TensorRT takes FP32 around FP16's Q, K and V as a request to sum in FP32.
            [Change("fp32", layers) for layers in attention_in_order if may_widen],
            [Change("gathers", (name,)) for name in sampling_layers(self._graph)],
            [Change("fp16", (name,)) for name in self._in_8_bits if name not in in_8_bits],
            [Change("fp32", (name,)) for name in self._narrow if may_widen or name not in work],
        ]

    def layers_by_form(self, changes: Sequence[Change]) -> dict[str, tuple[str, ...]]:
        """Returns all that these changes touch, with the layers that have to leave 8 bits along with them."""

        def asked(form: Form) -> set[str]:
            return {layer for change in changes if change.form == form for layer in change.layers}

        in_fp32 = asked("fp32")
        in_float = set(with_dependants(asked("fp16") | in_fp32, self._saved.int8.partners, self._in_8_bits))
        in_float |= {
            name for name in self._in_8_bits if name.endswith(ATTENTION) and projection_after(name) in in_float
        }
        forms = {
            "fp16": [name for name in self._in_8_bits if name in in_float - in_fp32],
            "fp32": [name for name in self._narrow if name in in_fp32],
            "gathers": [name for name in self._layers if name in asked("gathers")],
        }
        return {form: tuple(layers) for form, layers in forms.items() if layers}

    def share_leaving(self, changes: Sequence[Change]) -> float:
        """Returns the share of the work that these changes take out of its precision."""
        job, forms = self._saved.job, self.layers_by_form(changes)
        work = layer_work(job.checkpoint.model.arch, job.outputs, job.schedule) or work_by_layer(self._graph)
        leaving = sum(work.get(name, 0) for name in (*forms.get("fp16", ()), *forms.get("fp32", ())))
        return leaving / max(sum(work.values()), 1)

    def save(self, changes: Sequence[Change], folder: Path) -> steps.Saved:
        saved, forms, model = self._saved, self.layers_by_form(changes), self._graph.clone()
        job, quantization, in_fp32 = (
            replace(saved.job, folder=folder),
            saved.manifest.quantization,
            forms.get("fp32", ()),
        )
        if quantization:
            in_float = [name for name in self._in_8_bits if name in (*forms.get("fp16", ()), *in_fp32)]
            left, maps = set(self._in_8_bits) - set(in_float), saved.int8.feature_maps
            unneeded = {*chain(*maps.values())} - {each for name in left for each in maps.get(name, ())}
            dequantize(model, {*in_float, *unneeded}, quantization.neuron_copies, saved.int8.corrections)
            kept = (*quantization.kept_float, *in_float)
            quantization = replace(
                quantization,
                kept_float=tuple(sorted(kept, key=self._layers.index)),
                quantized_share=share_of_work(left, job.checkpoint.model.arch, job.outputs, job.schedule),
                attention_blocks=tuple(n for n in quantization.attention_blocks if in_block(n, ATTENTION) not in kept),
            )
        if in_fp32:
            widen(model, job.float_type, in_fp32)
        gather_samples(model, forms.get("gathers", ()))
        name_nodes(model)
        graph = steps.Graph(model, saved.in_fp32.union(in_fp32), saved.manifest.simplified, saved.int8)
        return steps.save(graph, quantization, job)
