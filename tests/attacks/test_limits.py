import pytest
import torch

import fastadv
from tests.helpers import build_tiny_cnn


@pytest.mark.parametrize("option", ["steps", "restarts"])
def test_count_past_the_limit_is_refused_before_allocation(option):
    model = build_tiny_cnn()
    data = torch.rand(4, 3, 8, 8), torch.arange(4)
    options = {"eps": 0.1, option: 10**9}
    with pytest.raises(fastadv.InputError, match=option):
        fastadv.attacks.square(model, *data, **options)
    with pytest.raises(fastadv.InputError, match=option):
        fastadv.evaluate(model, data, attack="square", **options)
