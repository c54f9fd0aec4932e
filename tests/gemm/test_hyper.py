import re

import pytest
import torch

import deep_gemm
from support.reference import same_bits

NAN = float("nan")


def tf32(x):
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def operands(m, n, k, device):
    return torch.randn(m, k, device=device).bfloat16(), torch.randn(n, k, device=device)


def prenorm(a, b, splits=None):
    front = () if splits is None else (splits,)
    d, squares = b.new_full((*front, len(a), len(b)), NAN), b.new_full((*front, len(a)), NAN)
    deep_gemm.tf32_hc_prenorm_gemm(a, b, d, squares, splits)
    return d, squares


def inside(shape, margin, dtype, device):
    """A view with NaN on every side, and the tensor that it is cut from."""
    whole = torch.full([size + 2 * margin for size in shape], NAN, dtype=dtype, device=device)
    return whole[tuple(slice(margin, margin + size) for size in shape)], whole


# On two SMs, M of 1, 50 and 120 or more get the three heights of tile.
@pytest.mark.parametrize(
    ("m", "n", "k", "splits"),
    [
        (1, 24, 64, None),
        (13, 24, 7168, 16),
        (50, 24, 1736, None),
        (120, 24, 2888, 1),
        (250, 24, 2880, 2),
        (5, 24, 192, 7),
        (7, 24, 0, 2),
        (120, 128, 640, None),
        (120, 41, 1024, 3),
        (3, 3, 8, None),
    ],
)
def test_small_integers_are_exact_and_nothing_around_is_touched(device, m, n, k, splits):
    deep_gemm.set_num_sms(2)
    front = () if splits is None else (splits,)
    a = inside((m, k), 8, torch.bfloat16, device)[0].copy_(torch.randint(-8, 9, (m, k)))
    b = inside((n, k), 4, torch.float32, device)[0].copy_(torch.randint(-8, 9, (n, k)))
    (d, around_d), (squares, around_squares) = (inside(s, 1, b.dtype, device) for s in [(*front, m, n), (*front, m)])
    deep_gemm.tf32_hc_prenorm_gemm(a, b, d, squares, num_splits=splits)

    shares = [units.tolist() for units in torch.arange(-(-k // 64)).tensor_split(splits or 1)]
    spans = [slice(64 * units[0], 64 * units[-1] + 64) if units else slice(0) for units in shares]
    a, b = a.double(), b.double()
    assert torch.equal(d.double(), torch.stack([a[:, s] @ b[:, s].T for s in spans]).view(d.shape))
    assert torch.equal(squares.double(), torch.stack([a[:, s].square().sum(1) for s in spans]).view(squares.shape))
    assert (~around_d.isnan()).sum() == d.numel()
    assert (~around_squares.isnan()).sum() == squares.numel()


@pytest.mark.parametrize("splits", [1, 16])
def test_b_is_rounded_as_in_a_tf32_matmul(device, splits):
    a, b = operands(137, 24, 28672, device)
    d, squares = prenorm(a, b, splits)
    assert deep_gemm.calc_diff(d.sum(0), a.double() @ tf32(b).double().T) < 1e-8
    assert torch.allclose(squares.sum(0).double(), a.double().square().sum(1), rtol=1e-5)


@pytest.mark.parametrize("splits", [None, 3])
def test_a_row_has_the_same_bits_in_any_batch(device, splits):
    a, b = operands(256, 24, 2048, device)
    d, squares = prenorm(a, b, splits)
    deep_gemm.set_num_sms(2)
    for rows in slice(77, 78), slice(3, 53), slice(None):
        part, part_squares = prenorm(a[rows], b, splits)
        assert same_bits(part, d[..., rows, :])
        assert same_bits(part_squares, squares[..., rows])


def test_nan_stays_in_its_row_and_column(device):
    a, b = operands(20, 24, 256, device)
    a[3, 200] = NAN
    b.view(torch.int32)[5, 9] = 0x7FFFFFFF  # which rounding by a bare addition would turn into -0
    d, squares = prenorm(a, b)
    row, column = torch.arange(20, device=device) == 3, torch.arange(24, device=device) == 5
    assert torch.equal(d.isnan(), row[:, None] | column)
    assert torch.equal(squares.isnan(), row)


def test_no_rows_and_the_compile_mode_write_nothing(device):
    a, b = operands(4, 24, 64, device)
    assert prenorm(a[:0], b, 2)[0].shape == (2, 0, 24)
    deep_gemm.set_compile_mode(1)
    assert all(x.isnan().all() for x in prenorm(a, b))


@pytest.mark.gpu
def test_a_graph_of_dependent_calls_replays_on_new_values():
    a, b = operands(24, 24, 512, "cuda")

    def twice():
        first, second, squares = b.new_zeros(24, 24), b.new_zeros(24, 24), b.new_zeros(2, 24)
        deep_gemm.tf32_hc_prenorm_gemm(a, b, first, squares[0])
        deep_gemm.tf32_hc_prenorm_gemm(a[:, :24], first, second, squares[1])
        return second, squares

    twice()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = twice()
    a.normal_()
    graph.replay()
    deep_gemm.set_pdl(False)
    assert all(same_bits(*pair) for pair in zip(replayed, twice(), strict=True))


@pytest.mark.gpu
def test_a_has_more_than_2_to_the_31_elements():
    a, b = torch.zeros(75000, 28672, dtype=torch.bfloat16, device="cuda"), torch.randn(24, 28672, device="cuda")
    a[-70:].normal_()
    (d, squares), (last, last_squares) = prenorm(a, b), prenorm(a[-70:], b)
    assert same_bits(d[-70:], last)
    assert same_bits(squares[-70:], last_squares)
    assert not d[:-70].any()


MISTAKES = {
    "a has dtype float32, but must have dtype bfloat16": lambda a, b, d: {"a": a.float()},
    "a has shape [1, 4, 64], but must be 2-dimensional": lambda a, b, d: {"a": a[None]},
    "b has dtype bfloat16, but must have dtype float32": lambda a, b, d: {"b": b.bfloat16()},
    "b has shape [24, 32], but must have shape [24, 64]": lambda a, b, d: {"b": b[:, :32]},
    "N, the number of rows of b, is 144, but must be from 1 to 128": lambda a, b, d: {"b": b.repeat(6, 1)},
    "K, the last size of a, is 60, but must be a multiple of 8": lambda a, b, d: {"a": a[:, :60], "b": b[:, :60]},
    "num_splits is 0, but must be from 1 to 65536": lambda a, b, d: {"num_splits": 0},
    "d has shape [4, 24], but must have shape [1, 4, 24]": lambda a, b, d: {"num_splits": 1},
    "sqr_sum has shape [5], but must have shape [4]": lambda a, b, d: {"sqr_sum": d.new_zeros(5)},
    "a has strides [1, 4], but": lambda a, b, d: {"a": a.view(64, 4).T},
    "must start at a multiple of 16 bytes": lambda a, b, d: {"b": b.new_zeros(24, 68)[:, 1:65]},
    "d has strides [1, 4], but the last must be 1": lambda a, b, d: {"d": d.view(24, 4).T},
    "d has shape [4, 24] and strides [0, 1], but": lambda a, b, d: {"d": d[:1].expand(4, 24)},
    "sqr_sum has shape [4] and strides [0], but": lambda a, b, d: {"sqr_sum": d.new_zeros(1).expand(4)},
    "overlaps d at": lambda a, b, d: {"sqr_sum": d[0, :4]},
    "overlaps sqr_sum at": lambda a, b, d: {"sqr_sum": b[0, :4]},
    "num_splits has type float, but must be of type int": lambda a, b, d: {"num_splits": 2.0},
    "sqr_sum has type None, but must be of type torch.Tensor": lambda a, b, d: {"sqr_sum": None},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_before_anything_is_written(device, message):
    (a, b), d = operands(4, 24, 64, device), torch.zeros(4, 24, device=device)
    arguments = {"a": a, "b": b, "d": d, "sqr_sum": d.new_zeros(4)} | MISTAKES[message](a, b, d)
    with pytest.raises(TypeError if "has type" in message else RuntimeError, match=re.escape(message)):
        deep_gemm.tf32_hc_prenorm_gemm(**arguments)
    assert not d.any()
