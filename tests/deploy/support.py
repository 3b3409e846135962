import io
import json

import numpy as np
from click.testing import CliRunner
from PIL import Image

from tests.artefacts import expected_outputs, random_pixels
from vit_deploy.cli import main


def write_images(folder, count):
    """At the tiny model's own size and lossless, so that NumPy alone gives the right answers."""
    folder.mkdir(parents=True)
    for index, pixels in enumerate(random_pixels(count)):
        Image.fromarray(pixels).save(folder / f"{index:04}.png")


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def assert_right(row, top_k=5, embedding=True, seed=0):
    with Image.open(row["path"]) as image:
        expected = {name: values[0] for name, values in expected_outputs(np.asarray(image)[None], seed=seed).items()}
    scores = np.exp(expected["logits"]) / np.exp(expected["logits"]).sum()
    best = np.argsort(-scores)[:top_k].tolist()
    assert row["error"] is None
    assert [(guess["index"], guess["label"]) for guess in row["predictions"]] == [(i, f"class {i}") for i in best]
    np.testing.assert_allclose([guess["score"] for guess in row["predictions"]], scores[best], atol=1e-4)
    if embedding:
        np.testing.assert_allclose(row["embedding"], expected["embedding"], atol=1e-4)
