import pytest

from benchmarks import cost_model
from vit_deploy.measure.estimate import CARDS, FITTED, WORST_ERROR, Constants, Work, card_for


def test_a_time_is_the_kernels_and_the_arithmetic():
    t4, ideal = CARDS[0], Constants(kernel_us=10, efficiency=1, gain_in_8_bits=2)
    assert t4.milliseconds(Work(0, 32.5e9, 0), 1, ideal) == pytest.approx(1)
    assert t4.milliseconds(Work(100, 0, 32.5e9), 4, ideal) == pytest.approx(1 + 2)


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


def test_the_constants_are_the_best_fit_and_the_stated_error_holds_on_unseen_cards():
    assert cost_model.fit(cost_model.CASES) == FITTED
    _, gains = cost_model.error_factors(cost_model.estimates_for_unseen_cards())
    assert gains.max() == pytest.approx(WORST_ERROR, abs=0.01)


def test_8_bits_gain_where_published_times_say_that_they_do():
    """INT8 was 0.99x FP16 at batch 1 on an H100; FP8 was 1.47x at batch 64 on an RTX 6000 Ada."""
    unseen = cost_model.estimates_for_unseen_cards().get
    for time_of in (unseen, lambda case: cost_model.estimated(case, FITTED)):
        assert cost_model.gain(time_of, ("B/16", "H100", 1, "int8")) < 1.1
        assert cost_model.gain(time_of, ("B/16", "RTX 6000 Ada", 64, "fp8")) > WORST_ERROR  # so tune chooses it
