import http.client
import json
from contextlib import closing

import numpy as np

from tests.artefacts import expected_outputs, random_pixels
from tests.deploy.support import png

PIXELS = random_pixels(24)
PNGS = [png(pixels) for pixels in PIXELS]


def head(length, route="/embed", more=""):
    return f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def reply(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read())


def assert_embeds(vectors, indices, seed=0):
    np.testing.assert_allclose(vectors, expected_outputs(PIXELS, seed=seed)["embedding"][indices], atol=1e-5)


def samples(text):
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(text)
    return {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}
