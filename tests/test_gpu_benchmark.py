import json

import pytest

from benchmarks import gpu
from tests.runtime.rigs import simulator


@pytest.mark.slow
def test_it_runs_at_toy_size(tmp_path, brief_timing):
    with simulator().simulated_gpu(gpus=[("Ampere", "8.6")]):
        gpu.main(["--toy", "--precisions", "int8,fp8", "--out", str(tmp_path / "gpu.json")])
    text = (tmp_path / "gpu.json").read_text()
    pytorch, engines = (json.loads(text)[part] for part in ("pytorch", "tensorrt"))
    fp8 = [engines.pop(name) for name in list(engines) if name.startswith("fp8")]
    assert len(fp8) == 3 and all("has no FP8" in row["left_out"] for row in fp8) and "/tmp" not in text
    assert list(pytorch) == ["stock", "ours", "merged in two blocks"]
    assert list(engines) == [
        "stock",
        "int8",
        "fp16, merged in two blocks",
        "int8, merged in two blocks",
        "int8, attention in float",
    ]
    for row in (*pytorch.values(), *engines.values()):
        assert row["mean_cosine"] > 0.99 and list(row["batches"]) == ["1", "4"]
        assert all(timed["ms"] > 0 and timed["speedup"]["low"] > 0 for timed in row["batches"].values())
    assert set(pytorch["merged in two blocks"]["batches"]["4"]["shares"]) >= {"attention", "merging", "linear"}
