"""Random problems of every form, with NaN in all their padding, and what each element of the output must become."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import deep_gemm
from support.reference import bits, dequantise, integer_operand, pack_exponents, random_operand

UNTOUCHED = 7


@dataclass(frozen=True)
class Format:
    fp8: bool = True
    b_rows: int = 128  # that share a scale
    packed: bool = False
    layout: str = "nt"
    output: torch.dtype = torch.bfloat16
    accumulates: bool = False

    def __str__(self):
        scales = f"fp8-{self.b_rows}{'-packed' * self.packed}" if self.fp8 else "bf16"
        return f"{scales}-{self.layout}-{str(self.output)[6:]}{'-c' * self.accumulates}"


@dataclass
class Case:
    run: Callable  # takes d
    start: torch.Tensor  # d's content before
    want: torch.Tensor
    tolerance: torch.Tensor

    def result(self):
        d = self.start.clone()
        self.run(d)
        return d

    def holds(self, d):
        return bool(((d.double() - self.want).abs() <= self.tolerance).all())


class Maker:
    """With `exact`, values are small integers and scales are powers of two, so every element must match."""

    def __init__(self, format, device, draw, exact, n, k):
        self.format, self.device, self.draw, self.exact, self.n, self.k = format, device, draw, exact, n, k
        self.options = {"recipe": (1, format.b_rows, 128)} if format.fp8 else {}

    def function(self, name):
        return getattr(deep_gemm, name.format(type="fp8" if self.format.fp8 else "bf16", layout=self.format.layout))

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def operand(self, *shape, block_rows=1):
        """The operand, and the numbers that it stands for."""
        values, scales = (integer_operand if self.exact else random_operand)(shape, block_rows, self.device)
        if self.format.packed:
            scales = torch.exp2(torch.log2(scales).round())
        numbers = dequantise((values, scales), block_rows)
        return ([values, scales], numbers) if self.format.fp8 else ([numbers.bfloat16()], numbers.bfloat16().double())

    def weights(self, *groups):
        return self.operand(*groups, self.n, self.k, block_rows=self.format.b_rows)

    def argument(self, operand, turned=False, packable=True):
        if self.format.packed and packable:
            scales = operand[1]
            packed = pack_exponents(scales.flatten(0, -2).cpu()).to(self.device)
            operand = [operand[0], packed.view(*scales.shape[:-1], -1)]
        operand = [x.mT.contiguous() for x in operand] if turned else operand
        if self.format.fp8 and self.draw.random() < 0.5:  # either way round in memory
            operand = [operand[0], operand[1].mT.contiguous().mT]
        return operand if self.format.fp8 else operand[0]

    def b_argument(self, b):
        return self.argument(b, self.format.layout[1] == "n", packable=self.format.b_rows == 1)

    @staticmethod
    def spoil(operand, rows):
        for x in operand:
            x.view(bits(x).dtype)[rows] = 0x7F if x.element_size() == 1 else -1

    def case(self, run, shape, products):
        """`products` has the index of each written part of d, and its two factors."""
        start = torch.full(shape, UNTOUCHED, dtype=self.format.output, device=self.device)
        want, tolerance = start.double(), torch.zeros(shape, dtype=torch.float64, device=self.device)
        for index, a, b in products:
            product = (a @ b.mT).to(self.format.output)
            want[index] = (product + UNTOUCHED if self.format.accumulates else product).double()
            if not self.exact:
                rounding = 2**-6 if self.format.output == torch.bfloat16 else 2**-20
                tolerance[index] = (product.abs() + UNTOUCHED) * rounding + a.abs() @ b.abs().mT * 2**-11
        return Case(run, start, want, tolerance)

    def sizes(self, groups, most):
        return [
            self.draw.choice([0, 1, most, self.draw.randint(0, most), self.draw.randint(0, most)])
            for _ in range(groups)
        ]

    def dense(self, _groups, m):
        (a, a_numbers), (b, b_numbers) = self.operand(m, self.k), self.weights()
        a, b = self.argument(a, self.format.layout[0] == "t"), self.b_argument(b)

        def run(d):
            self.function("{type}_gemm_{layout}")(a, b, d, d if self.format.accumulates else None, **self.options)

        return self.case(run, (m, self.n), [(slice(None), a_numbers, b_numbers)])

    def masked(self, groups, m):
        counts, hint = self.sizes(groups, m), self.draw.choice([1, 30, 1000])
        (a, a_numbers), (b, b_numbers) = self.operand(groups, m, self.k), self.weights(groups)
        a, b, masked_m = self.argument(a), self.b_argument(b), self.ints(counts)
        self.spoil(a if self.format.fp8 else [a], torch.arange(m, device=self.device) >= masked_m[:, None])
        return self.case(
            lambda d: self.function("m_grouped_{type}_gemm_nt_masked")(a, b, d, masked_m, hint, **self.options),
            (groups, m, self.n),
            [((g, slice(count)), a_numbers[g, :count], b_numbers[g]) for g, count in enumerate(counts)],
        )

    def _by_labels(self, groups, labels, call):
        """A label of -1 is a row that becomes zeros, and one of -2 a row that stays as it is."""
        labels = self.ints(labels)
        (a, a_numbers), (b, b_numbers) = self.operand(len(labels), self.k), self.weights(groups)
        a, b = self.argument(a), self.b_argument(b)
        self.spoil(a if self.format.fp8 else [a], labels < 0)
        products = [(labels == g, a_numbers[labels == g], b_numbers[g]) for g in range(groups)]
        products.append((labels == -1, a_numbers[labels == -1] * 0, b_numbers[0]))
        return self.case(call(a, b), (len(labels), self.n), products)

    def _contiguous(self, layout, alignment, **options):
        def run(a, b, d):
            deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
            self.function("m_grouped_{type}_gemm_{layout}_contiguous")(a, b, d, layout, **options, **self.options)

        return lambda a, b: lambda d: run(a, b, d)

    def labelled(self, groups, m):
        alignment, labels = self.draw.choice([1, 24, 128, 128, 256]), [-1]
        for size in self.sizes(groups + 2, m):  # in any order, with repeats and whole blocks of padding
            labels += [self.draw.randint(-1, groups - 1)] * size + [-1] * (-size % alignment)
        labels = [*labels[1:], -1]
        return self._by_labels(groups, labels, self._contiguous(self.ints(labels), alignment))

    def row_ends(self, groups, m):
        alignment, zeroed, labels, ends = self.draw.choice([1, 24, 128, 256]), self.draw.random() < 0.7, [], []
        for group, size in enumerate(self.sizes(groups, m)):
            ends.append(len(labels) + size)
            labels += [group] * size + [-1 if zeroed else -2] * (-size % alignment)
        options = {"use_psum_layout": True, "ensure_zero_padding": zeroed}
        return self._by_labels(groups, labels + [-2] * 50, self._contiguous(self.ints(ends), alignment, **options))

    def offsets(self, groups, m):
        sizes, hint = self.sizes(groups, m), self.draw.choice([4, 30, 300])
        offsets = [0, *itertools.accumulate(sizes)]
        on_device = self.ints(offsets, torch.int64)

        def call(a, b):
            scales = a[1].new_full((a[1].shape[1], (len(a[1]) + 31 * groups) // 32 * 32), torch.nan)
            for group, (first, end) in enumerate(itertools.pairwise(offsets)):
                scales[:, (first + 31 * group) // 32 * 32 :][:, : end - first] = a[1][first:end].T
            return lambda d: deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_offset((a[0], scales), b, on_device, d, hint)

        return self._by_labels(groups, [g for g, size in enumerate(sizes) for _ in range(size)] + [-2] * 5, call)

    def _along_k(self, m, depths, join, **options):
        a, b = [self.operand(m, k) for k in depths], [self.operand(self.n, k) for k in depths]
        a_argument, b_argument = join([part for part, _ in a]), join([part for part, _ in b])

        def run(d):
            deep_gemm.set_mk_alignment_for_contiguous_layout(256)
            c = d if self.format.accumulates else None
            self.function("k_grouped_{type}_gemm_{layout}_contiguous")(a_argument, b_argument, d, c=c, **options)

        return self.case(run, (len(depths), m, self.n), [(g, a[g][1], b[g][1]) for g in range(len(depths))])

    def _stack(self, parts, alignment):
        """Groups one below another, with zeros up to each one's alignment; scales have no gaps."""
        parts = [self.argument(part, turned=True) if part[0].numel() else None for part in parts]
        parts = [part if self.format.fp8 else [part] for part in parts if part is not None]
        padded = [torch.nn.functional.pad(bits(part[0]), (0, 0, 0, -len(part[0]) % alignment)) for part in parts]
        values = torch.cat(padded).view(parts[0][0].dtype)
        return (values, torch.cat([part[1] for part in parts])) if self.format.fp8 else values

    def depths(self, groups, m):
        depths = [128 * blocks for blocks in self.sizes(groups, 6)] + [128]

        def join(parts):
            if self.format.layout == "tn":
                return self._stack(parts, 1)
            return torch.cat([part[0].flatten() for part in parts]), torch.cat([part[1] for part in parts], 1)

        return self._along_k(m, depths, join, ks_cpu=depths, grouped_layout=self.ints(depths))

    def depth_ends(self, groups, m):
        depths, ends = [*self.sizes(groups, 700), 5], [0]
        for depth in depths:
            ends.append(ends[-1] + -ends[-1] % 256 + depth)
        options = {"ks_cpu": None, "grouped_layout": self.ints(ends[1:]), "use_psum_layout": True}
        return self._along_k(m, depths, lambda parts: self._stack(parts, 256), **options)


FP32 = torch.float32
WGRAD = {"b_rows": 1, "output": FP32, "accumulates": True}
BF16 = {"fp8": False}

FORMS = [
    *[("dense", Format(layout=layout, **kind)) for layout in ("nt", "nn", "tn", "tt") for kind in ({}, BF16)],
    ("dense", Format(accumulates=True)),
    ("dense", Format(output=FP32)),
    ("dense", Format(packed=True)),
    ("dense", Format(b_rows=1, packed=True)),
    ("dense", Format(**WGRAD)),
    ("dense", Format(**BF16, accumulates=True)),
    ("dense", Format(**BF16, output=FP32)),
    ("dense", Format(**BF16, layout="tn", output=FP32, accumulates=True)),
    *[(form, Format(**kind)) for form in ("masked", "labelled", "row_ends") for kind in ({}, BF16)],
    *[(form, Format(b_rows=1, packed=True)) for form in ("masked", "labelled")],
    *[("labelled", Format(layout="nn", **kind)) for kind in ({}, BF16)],
    ("offsets", Format()),
    ("depths", Format(layout="nt", **WGRAD)),
    ("depths", Format(layout="nt", output=FP32, accumulates=True)),
    ("depths", Format(layout="tn", b_rows=1, output=FP32)),
    *[
        (form, Format(layout="tn", **WGRAD, **kind))
        for form in ("depths", "depth_ends")
        for kind in ({}, BF16, {"packed": True})
    ],
]
