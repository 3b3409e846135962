import pytest

from vit_deploy.artefact.spec import Architecture
from vit_deploy.engine.kernels import Work
from vit_deploy.measure.estimate import CARDS, Constants, card_for, gain_from_8_bits

B16 = Architecture(image_size=(224, 224), patch_size=16, width=768, depth=12, heads=12, mlp_width=3072)


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_traffic():
    t4, ideal = CARDS[0], Constants(kernel_us=0, arithmetic=1, memory=1)
    assert t4.milliseconds([Work(32.5e9, "fp16", 0, 1000)], ideal) == pytest.approx(1)
    assert t4.milliseconds([Work(32.5e9, "int8", 0, 1000)], ideal) == pytest.approx(0.5)
    assert t4.milliseconds([Work(32.5e9, "int8", 320e6, 320e6)], ideal) == pytest.approx(2)


@pytest.mark.parametrize(
    ("capabilities", "gpu", "card"),
    [
        ((), None, "L40S"),
        (("12.0", "8.6"), None, "A10"),
        (("8.9",), "NVIDIA L4", "L4"),
        (("8.0",), "NVIDIA A100-SXM4-40GB", "A100"),
        (("9.0",), "NVIDIA H200", "H100"),
        (("7.0",), "Tesla V100", "T4"),
    ],
)
def test_which_card_stands_for_a_gpu(capabilities, gpu, card):
    assert card_for(capabilities, gpu).name == card


def test_8_bits_gain_where_published_times_say_that_they_do():
    """INT8 was 0.99x FP16 at batch 1 on an H100; FP8 was 1.47x at batch 64 on an RTX 6000 Ada."""
    assert gain_from_8_bits(B16, "int8", 1, card_for(["9.0"])) < 1.1
    assert gain_from_8_bits(B16, "fp8", 64, card_for([], "RTX 6000 Ada")) > 1.2
