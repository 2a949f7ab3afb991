import pytest
import torch

from lightning_ood.functional.numerics import inner


@pytest.mark.parametrize(
    "shape", [(3, 5, 4), (700, 300, 64), (40, 5000, 64), (1, 140_000, 64), (0, 1000, 2048)]
)
def test_inner_is_a_matrix_product_on_every_route(shape):
    rows, others = torch.randn(shape[0], shape[2]), torch.randn(shape[1], shape[2])
    offset = torch.randn(shape[1])
    expected = rows.double() @ others.double().T + offset
    torch.testing.assert_close(inner(rows, others, offset).double(), expected, atol=1e-4, rtol=0)
