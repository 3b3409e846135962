"""`export --text`: the text tower is traced, simplified and saved, and then judged from strings to embeddings."""

import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from vit_deploy import progress
from vit_deploy.artefact.manifest import Checksum
from vit_deploy.artefact.metrics import allowed_relative_error, cosines, relative_errors
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.text import TEXTS, TextInfo
from vit_deploy.errors import CheckFailed, writing
from vit_deploy.graph import storage
from vit_deploy.graph.simplify import simplify
from vit_deploy.graph.trace import trace_text
from vit_deploy.pipeline.memory import release_memory
from vit_deploy.runtime.text import TextEncoder
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.source import TextTower

# It stays in FP32, which keeps any budget: ONNX Runtime would widen FP16 again on a CPU, and gain nothing.
_ALLOWED_ERROR = allowed_relative_error(PRECISIONS["fp32"].min_cosine)
# As macOS writes file names. These are not among TEXTS, which every artefact's self-check refers to.
_DECOMPOSED = [unicodedata.normalize("NFD", text) for text in ("고양이 사진", "un café à Zürich", "パンダ")]


def export_text(tower: TextTower, image_graph: Path) -> tuple[TextInfo, dict[str, Checksum]]:
    """Writes the tower's files beside the image graph, and returns what the manifest records of them."""
    graph, tokenizer_file = image_graph.with_suffix(".text.onnx"), image_graph.with_suffix(".tokenizer.json")
    with blaming("The tokenizer", "be converted"), quietly():
        tokenizer, cleaning = tower.portable_tokenizer()
        ids = tower.tokenize(TEXTS)
    with writing(tokenizer_file):
        tokenizer_file.write_text(tokenizer.to_str(), encoding="utf-8")
    scratch = storage.Scratch(graph.parent)
    with progress.task("Exporting the text tower"), blaming("The text tower", "be traced to ONNX"), quietly():
        scratch.store(model := trace_text(tower.module, ids, any_length=tokenizer.padding["length"] is None))
    model, _ = simplify(model, ids[:2].numpy(), scratch)
    files = [*storage.save(model, graph), graph, tokenizer_file]
    del model
    scratch.clear()
    release_memory()
    info = TextInfo(
        graph_file=graph.name,
        tokenizer_file=tokenizer_file.name,
        cleaning=cleaning,
        max_tokens=tokenizer.truncation["max_length"],
        logit_scale=tower.scale,
        logit_bias=tower.bias,
    )
    return _proved(tower, TextEncoder(graph.parent, info, None)), {file.name: Checksum.of(file) for file in files}


@torch.no_grad()
def _proved(tower: TextTower, encoder: TextEncoder) -> TextInfo:
    """Each text is judged alone and in a batch, where it is padded, and so is one that has to be cut."""
    texts = [*TEXTS, "a cat and a rocket " * encoder.info.max_tokens]
    for text in [*texts, *_DECOMPOSED]:
        if (ours := encoder.token_ids([text])[0].tolist()) != (theirs := tower.tokenize([text])[0].tolist()):
            raise CheckFailed(f"Our tokens for {text[:80]!r} are {ours}, and the source's are {theirs}.")
    with progress.task("Comparing the text tower with the original"):
        with quietly():
            expected = tower.embed(texts).numpy()
        alone = np.concatenate([encoder.embed(text, truncate=True).vectors for text in texts])
        together = encoder.embed(texts, truncate=True).vectors
    for actual in (alone, together):
        if not (errors := relative_errors(actual, expected)).max() <= _ALLOWED_ERROR:
            raise CheckFailed(
                f"The text tower differs from the original by {errors.max():.2g} for {texts[errors.argmax()][:80]!r}, "
                "so nothing was written.\nLeave `text` out, and please report this."
            )
    worst, answers = float(cosines(together, expected).min()), together[: len(TEXTS)].astype("<f4").tobytes()
    return replace(encoder.info, worst_cosine=worst, self_check=answers)
