import numpy as np
import pytest
import torch

from jaxmodel.support.errors import InputError, Notice
from tests.torch_bridge.models import CONFIGS, build, random_tokens


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("chunk", [1, 3, 512])
def test_greedy_tokens_are_those_of_repeated_full_passes(name, chunk):
    model = build(name)
    want = prompt = torch.tensor(random_tokens(2, 7))
    for _ in range(6):
        want = torch.cat([want, model(want).logits[:, -1:].argmax(-1)], 1)
    assert torch.equal(model.generate(prompt, max_new_tokens=6, prefill_chunk=chunk), want)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_row_equals_its_prompt_alone(name):
    model, tokens = build(name), random_tokens(4, 9)
    mask = np.ones((4, 9), bool)
    mask[0, :8] = mask[1, 3:] = mask[2, 2:5] = mask[3, 0] = False
    result = model.generate(tokens, mask=mask, max_new_tokens=8, prefill_chunk=3)
    assert np.array_equal(result[:, :9], tokens)
    for row in range(4):
        alone = model.generate(tokens[row, mask[row]][None], max_new_tokens=8)
        assert torch.equal(result[row, 9:], alone[0, -8:])


def test_a_stopped_row_repeats_its_token_and_the_last_to_stop_ends_the_loop():
    model, tokens = build("odd"), random_tokens(2, 4)
    options = {"max_new_tokens": 12, "temperature": 2.0}
    free = model.generate(tokens, **options)[:, 4:].tolist()
    stops = [free[0][1], free[1][6]]
    ends = [min(row.index(stop) for stop in stops if stop in row) for row in free]
    assert ends[0] != ends[1]
    seen = []
    new = model.generate(tokens, stop_tokens=stops, on_token=seen.append, **options)[:, 4:]
    want = [
        [row[min(i, end)] for i in range(max(ends) + 1)]
        for row, end in zip(free, ends, strict=True)
    ]
    assert new.tolist() == np.stack(seen, 1).tolist() == want


def test_the_seed_decides_the_draws():
    model, tokens = build("hybrid"), random_tokens(1, 3).repeat(2, 0)
    first, again, other = (model.generate(tokens, temperature=5.0, seed=s) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first[0], first[1])


def test_generation_ends_at_the_models_limit():
    model = build("odd")
    with pytest.warns(Notice, match="limit of 64"):
        assert model.generate(random_tokens(1, 61)).shape == (1, 64)
    assert model.generate([[1, 2]], max_new_tokens=0).tolist() == [[1, 2]]


def test_filters_without_a_temperature_get_a_notice():
    with pytest.warns(Notice, match="no effect at temperature 0"):
        build("odd").generate([[1]], max_new_tokens=1, top_k=3)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[]], {}, "prompt is empty"),
        ([[1], [2]], {"mask": [[True], [False]]}, "row 1 is empty"),
        ([[1] * 64], {}, "limit of 64"),
        ([[37]], {}, "outside the model's vocabulary"),
        ([[1]], {"stop_tokens": [37]}, "stop token 37"),
        ([[1]], {"temperature": float("nan")}, "temperature must be"),
        ([[1]], {"top_p": 0}, "top_p must be above 0"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens must be"),
    ],
)
def test_bad_requests(tokens, options, message):
    with pytest.raises(InputError, match=message):
        build("odd").generate(tokens, **options)


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float16])
def test_sampling_does_not_depend_on_torchs_default_type(default):
    """It would round the random numbers, and float16 cannot hold the sum of the logits."""
    model, tokens = build("odd"), random_tokens(8, 2)
    model.head_bias.add_(100)
    want = model.generate(tokens, temperature=2.0)
    torch.set_default_dtype(default)
    try:
        assert model.generate(tokens, temperature=2.0).equal(want)
    finally:
        torch.set_default_dtype(torch.float32)
