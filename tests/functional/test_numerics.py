import pytest
import torch

from lightning_ood.functional.numerics import exact, inner
from lightning_ood.private import precision_backends


@pytest.mark.parametrize(
    "shape", [(3, 5, 4), (700, 300, 64), (40, 5000, 64), (1, 140_000, 64), (0, 1000, 2048)]
)
def test_inner_is_a_matrix_product_on_every_route(shape):
    rows, others = torch.randn(shape[0], shape[2]), torch.randn(shape[1], shape[2])
    offset = torch.randn(shape[1])
    expected = rows.double() @ others.double().T + offset
    torch.testing.assert_close(inner(rows, others, offset).double(), expected, atol=1e-4, rtol=0)


@pytest.fixture
def backends():
    """Those that `exact` sets, with torch's defaults restored afterwards."""
    own = precision_backends()
    yield own
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, *own) if own else ():
        backend.fp32_precision = "none"


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_exact_keeps_both_of_torchs_interfaces_readable(backends, precision):
    torch.set_float32_matmul_precision(precision)
    before = [backend.fp32_precision for backend in backends]
    with exact():
        assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == precision
    assert [backend.fp32_precision for backend in backends] == before


@pytest.mark.skipif(not precision_backends(), reason="`fp32_precision` needs torch 2.9")
def test_exact_leaves_an_inherited_precision_inherited(backends):
    torch.backends.fp32_precision = "tf32"
    with exact():
        assert {backend.fp32_precision for backend in backends} == {"ieee"}
    assert {backend.fp32_precision for backend in backends} == {"tf32"}
    torch.backends.fp32_precision = "ieee"
    assert {backend.fp32_precision for backend in backends} == {"ieee"}
