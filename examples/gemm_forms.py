"""One small problem in each of deep_gemm's forms. It runs on a Hopper GPU if there is one, else on the CPU."""

import torch

import deep_gemm

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
groups, n, k = 3, 256, 512
counts = [3, 0, 130]

weights = torch.randn(groups, n, k)
casts = [deep_gemm.per_block_cast_to_fp8(matrix, use_ue8m0=False) for matrix in weights]
b = torch.stack([values for values, _ in casts]), torch.stack([scales for _, scales in casts])
x = torch.randn(384, k)
a = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False)
d = torch.empty(384, n, dtype=torch.bfloat16)


def ints(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def report(form: str, got: torch.Tensor, want: torch.Tensor) -> None:
    print(f"{form:12} relative error {(got - want).norm() / want.norm():.4f}")


deep_gemm.fp8_gemm_nt(a, casts[0], d)
report("dense", d, x @ weights[0].T)

deep_gemm.bf16_gemm_nn(x.bfloat16(), weights[0].T.contiguous().bfloat16(), d)
report("BF16", d, x @ weights[0].T)

# Groups start at multiples of 128: rows 0 to 3 are group 0, and rows 128 to 258 are group 2.
labels = ints([0] * 3 + [-1] * 125 + [2] * 130 + [-1] * 126)
deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, labels)
report("labels", d[128:258], x[128:258] @ weights[2].T)

deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d.zero_(), ints([3, 128, 258]), use_psum_layout=True)
report("prefix sums", d[128:258], x[128:258] @ weights[2].T)

# Each group has room for 128 rows of its own.
stacked = [part.view(groups, 128, -1) for part in a]
deep_gemm.m_grouped_fp8_gemm_nt_masked(stacked, b, d.view(groups, 128, n), ints([3, 0, 100]), expected_m=32)
report("masked", d[256:356], x[256:356] @ weights[2].T)

# No padding between groups' rows; their scales are transposed, and start at multiples of 32.
offsets = [0, 3, 3, 133]
scales = torch.empty(k // 128, (384 + 31 * groups) // 32 * 32)
for group, count in enumerate(counts):
    start = (offsets[group] + 31 * group) // 32 * 32
    scales[:, start : start + count] = a[1][offsets[group] : offsets[group + 1]].T
deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_offset((a[0], scales), b, torch.tensor(offsets), d, expected_m=44)
report("offsets", d[3:133], x[3:133] @ weights[2].T)

# Weight gradients sum over each group's tokens, so here the scales run down the columns.
depths, output_gradient, gradients = [128, 0, 256], torch.randn(384, n), torch.zeros(groups, n, k)
left, right = (deep_gemm.per_channel_cast_to_fp8(matrix, use_ue8m0=False) for matrix in (output_gradient, x))
deep_gemm.k_grouped_fp8_gemm_tn_contiguous(left, right, gradients, depths, ints(depths), c=gradients)
report("K-grouped", gradients[2], output_gradient[128:].T @ x[128:])
