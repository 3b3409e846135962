"""Starts one of the servers that `serving` compares, on loopback: python -m benchmarks.servers NAME PORT ENGINE.

Each takes a JPEG as the body and gives its five likeliest classes. The peers' workers are fresh processes, so their
settings travel in the environment.
"""

import io
import os
import sys
from functools import cache
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image

from benchmarks import standin_engine

if __name__ == "__main__":
    os.environ.update(zip(("SERVER", "SERVER_PORT", "SERVER_ENGINE"), sys.argv[1:], strict=True))
KIND, *SETTINGS = os.environ["SERVER"].split("+")
PORT, ENGINE = os.environ["SERVER_PORT"], os.environ["SERVER_ENGINE"]
WORKERS = len(os.sched_getaffinity(0)) + ("spare" in SETTINGS)


def decode(content: bytes) -> np.ndarray:
    if "fast" in SETTINGS:
        from vit_deploy.images import read_pixels

        return read_pixels(content, our_recipe(), fast=True)
    image = Image.open(io.BytesIO(content))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.resize((standin_engine.SIZE,) * 2, Image.Resampling.BILINEAR))


@cache
def our_recipe() -> object:
    from vit_deploy.artefact.manifest import read_manifest

    return read_manifest(Path(ENGINE)).preprocessing


def classify(images: list[np.ndarray]) -> list[dict]:
    logits = standin_engine.run(np.stack(images))["logits"]
    scores = np.exp(logits - logits.max(1, keepdims=True))
    scores /= scores.sum(1, keepdims=True)
    return [
        {"predictions": [[{"index": n, "label": f"class {n}", "score": float(row[n])} for n in best]]}
        for row, best in zip(scores, np.argsort(-logits)[:, :5].tolist(), strict=True)
    ]


if KIND == "mosec":
    import mosec

    class Decode(mosec.Worker):
        def deserialize(self, data: bytes) -> np.ndarray:
            return decode(data)

        def forward(self, data: np.ndarray) -> np.ndarray:
            return data

    class Classify(Decode):
        def forward(self, data: list) -> list:
            return classify(data)

    def main() -> None:
        sys.argv[1:] = "--address", "127.0.0.1", "--port", PORT, "--log-level", "error", "--timeout", "30000"
        server, staged = mosec.Server(), "staged" in SETTINGS
        if staged:
            server.append_worker(Decode, num=WORKERS, route="/classify")
        batching = {"max_batch_size": 8 if "8" in SETTINGS else standin_engine.MAX_BATCH, "max_wait_time": 1}
        server.append_worker(Classify, num=1 if staged else WORKERS, route="/classify", **batching)
        server.run()

elif KIND == "litserve":
    import litserve
    from fastapi import Body

    class Api(litserve.LitAPI):
        def decode_request(self, request: Annotated[bytes, Body(media_type="image/jpeg")]) -> np.ndarray:
            return decode(request)

        def batch(self, inputs: list) -> list:
            return inputs

        def predict(self, images: list) -> list:
            return classify(images)

    def main() -> None:
        size = 8 if "8" in SETTINGS else standin_engine.MAX_BATCH
        api = Api(max_batch_size=size, batch_timeout=0.002, api_path="/classify")
        server = litserve.LitServer(api, accelerator="cpu", workers_per_device=WORKERS)
        server.run("127.0.0.1", PORT, num_api_servers=1, log_level="error", generate_client_file=False)

else:

    def main() -> None:
        from vit_deploy import cli

        with standin_engine.installed():
            cli.main(["serve", "--engine", ENGINE, "--port", PORT, "--decode", "fast" if SETTINGS else "exact"])


if __name__ == "__main__":
    main()
