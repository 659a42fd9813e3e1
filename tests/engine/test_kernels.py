import pytest
import torch

from interv.engine.kernels import _OneDnnLinear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("tokens", [32, 35])
@torch.no_grad()
def test_padded_rows_leave_the_product_as_it_is(tokens):
    layer, inputs = torch.nn.Linear(256, 320), torch.randn(tokens, 4, 256, generator=torch.Generator().manual_seed(0))
    with _OneDnnLinear(64):
        found = layer(inputs.transpose(0, 1))
    torch.testing.assert_close(found, layer(inputs.transpose(0, 1)))
