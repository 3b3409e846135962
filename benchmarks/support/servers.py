"""Starts a server on loopback with the stand-in engine: python -m benchmarks.support.servers PORT ENGINE NAME [FLAGS].

NAME is `serve`, with its flags, or `mosec`. Workers are fresh processes that import this module, so its settings travel
in the environment, and the stand-in is put in place on import.
"""

import io
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.support import standin_engine

if __name__ == "__main__":
    os.environ.update(SERVER_ENGINE=sys.argv[2], SERVER=" ".join(sys.argv[3:]))
ENGINE, (NAME, *FLAGS) = os.environ["SERVER_ENGINE"], os.environ["SERVER"].split()


def decode(content):
    if "--our-decoder" in FLAGS:
        from vit_deploy.images import read_pixels

        return read_pixels(content, preprocessing(), fast=True)
    image = Image.open(io.BytesIO(content))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.resize((standin_engine.SIZE,) * 2, Image.Resampling.BILINEAR))


@cache
def preprocessing():
    from vit_deploy.artefact.manifest import read_manifest

    return read_manifest(Path(ENGINE)).preprocessing


def classify(images):
    logits = standin_engine.run(np.stack(images))["logits"]
    scores = np.exp(logits - logits.max(1, keepdims=True))
    scores /= scores.sum(1, keepdims=True)
    return [
        {"predictions": [[{"index": n, "label": f"class {n}", "score": float(row[n])} for n in best]]}
        for row, best in zip(scores, np.argsort(-logits)[:, :5].tolist(), strict=True)
    ]


if NAME == "mosec":
    import mosec

    class Classify(mosec.Worker):
        def deserialize(self, data):
            return decode(data)

        def forward(self, data):
            return classify(data)

    def main(port):
        """One worker more than there are CPUs, with batches of 8, beat separate stages and larger batches."""
        sys.argv[1:] = "--address", "127.0.0.1", "--port", port, "--log-level", "error", "--timeout", "30000"
        server, workers = mosec.Server(), len(os.sched_getaffinity(0)) + 1
        server.append_worker(Classify, num=workers, route="/classify", max_batch_size=8, max_wait_time=1)
        server.run()

else:
    standin_engine.installed().start()

    def main(port):
        from vit_deploy import cli

        cli.main(["serve", "--engine", ENGINE, "--port", port, *FLAGS])


if __name__ == "__main__":
    main(sys.argv[1])
