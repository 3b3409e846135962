"""One model, one set of images, and a work folder in which artefacts and answers are made once and then reused."""

import argparse
import hashlib
import json
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

import vit_deploy
from benchmarks.support.report import measured_run
from vit_deploy.accuracy.labels import read_labels
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.metrics import cosines
from vit_deploy.images import find_images
from vit_deploy.sources.presets import built_in_presets, read_preset
from vit_deploy.system.files import sha256_of, write_atomically

BATCH = 8


def parser(description):
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--model", default="b16", help="a preset, or a model on the Hugging Face Hub")
    options.add_argument("--size", help="as export takes it, if not the model's own")
    options.add_argument("--calibration", type=Path, required=True, help="images for calibrating and searching")
    options.add_argument("--validation", type=Path, required=True, help="other images, for the reported figures")
    options.add_argument("--labels", type=Path, help="file,label table for the validation images")
    options.add_argument("--limit", type=int, help="use this many validation images, evenly spaced")
    options.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="delete it to measure afresh")
    return options


class Study:
    def __init__(self, options):
        self.model, self.calibration = options.model, options.calibration
        preset, self.size = built_in_presets().get(self.model), options.size
        self.hub_id = read_preset(preset).source if preset else self.model
        self.work = options.work / "-".join(map(str, filter(None, (Path(self.model).name, self.size))))
        self.work.mkdir(parents=True, exist_ok=True)
        files = find_images([options.validation])
        count = min(options.limit or len(files), len(files))
        self.files = [files[index * len(files) // count] for index in range(count)]
        self._labels = options.labels
        self._images_key = hashlib.sha256("\n".join(map(sha256_of, self.files)).encode()).hexdigest()[:12]

    def spot_check(self, run):
        """For a model that is not approximated: a few images show that it is the same one."""
        similarity = cosines(run(self.files[:BATCH]), self.expected[:BATCH])
        return {"images": len(similarity), "mean_cosine": similarity.mean(), "worst_cosine": similarity.min()}

    @cached_property
    def original(self):
        """The model as transformers runs it: pixel_values to logits, or to the embedding where it has no head."""
        import torch
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.hub_id)
        classifies = any("Classification" in name for name in config.architectures or ())
        loader = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        source = loader.from_pretrained(self.hub_id, dtype=torch.float32)

        class MainOutput(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.source = getattr(source, "vision_model", source)
                self.projection = getattr(source, "visual_projection", torch.nn.Identity())

            def forward(self, pixel_values):
                result = self.source(pixel_values=pixel_values)
                if classifies:
                    return result.logits
                return (
                    result.last_hidden_state[:, 0]
                    if config.model_type == "vit"
                    else self.projection(result.pooler_output)
                )

        return MainOutput().eval().requires_grad_(False)

    @cached_property
    def _processor(self):
        import transformers

        processor = transformers.AutoImageProcessor.from_pretrained(self.hub_id, backend="pil")
        return processor if self.size is None else self._resized(processor)

    def _resized(self, processor):
        """The crop keeps its share of the image."""
        import transformers

        side, usual = int(self.size), processor.crop_size["height"]
        sizes = {"size": {"shortest_edge": side * processor.size["shortest_edge"] // usual}, "crop_size": side}
        return transformers.AutoImageProcessor.from_pretrained(self.hub_id, backend="pil", **sizes)

    def pixel_values(self, files):
        """By transformers' own preprocessing."""
        return self._processor([Image.open(file).convert("RGB") for file in files], return_tensors="np").pixel_values

    @cached_property
    def expected(self):
        import torch

        return self.answers(
            "transformers", lambda: lambda files: self.original(torch.from_numpy(self.pixel_values(files))).numpy()
        )

    def answers(self, key, opener):
        """`opener()` gives a function from files to the main output."""
        path = self.work / f"answers-{key}-{self._images_key}.npy"
        if not path.exists():
            run = opener()
            batches = [run(self.files[start : start + BATCH]) for start in range(0, len(self.files), BATCH)]
            np.save(path, np.concatenate(batches))
        return np.load(path)

    def answers_of(self, artefact, *, true_fp16=False, backend=None):
        """From the image files, through our own preprocessing."""
        manifest = read_manifest(artefact)

        def opener():
            if not true_fp16:
                model = vit_deploy.load(artefact, backend=backend)
                return lambda files: self.main_output(model.run(model.preprocess(files)))
            from vit_deploy.graph import narrow, storage
            from vit_deploy.images import read_batch

            graph, scratch = stack.enter_context(storage.reopened(artefact))
            run = scratch.open(narrow.with_rounding(graph, manifest.float_type))
            return lambda files: self.main_output(run(read_batch(files, manifest.preprocessing)))

        with ExitStack() as stack:
            return self.answers(f"{manifest.checksum.sha256[:12]}{'-fp16' if true_fp16 else ''}-{backend}", opener)

    def main_output(self, outputs):
        """Returns the one of an artefact's outputs that `original` gives."""
        return next(iter(outputs.values()))

    def score(self, answers):
        similarity = cosines(answers, self.expected)
        scores = {"images": len(answers), "mean_cosine": similarity.mean(), "worst_cosine": similarity.min()}
        if self._labels:
            labels = read_labels(self._labels, self.files, [str(index) for index in range(answers.shape[1])])
            scores["top1"] = np.mean(answers.argmax(1) == labels)
            scores["agreement"] = np.mean(answers.argmax(1) == self.expected.argmax(1))
        return scores

    def made(self, name, command, *arguments):
        """Run `vit-deploy export` or `tune` as a user would. Its result, with the seconds and peak memory it took."""
        record = self.work / f"{name}.run.json"
        arguments += ("--size", self.size) if self.size else ()
        line = [str(word) for word in (command, "--model", self.model, "--out", self.work / name, "--json", *arguments)]
        if not record.exists() or json.loads(record.read_text())["arguments"] != line:
            write_atomically(record, json.dumps(measured_run(line)).encode())
        result = json.loads(record.read_text())
        return result.get("exported", {}) | result
