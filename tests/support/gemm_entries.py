"""For every public GEMM: valid arguments whose sums are exact, and what they mean in plain PyTorch."""

import inspect
import itertools
import re
from dataclasses import dataclass

import torch

import deep_gemm
from support.draws import SAME_AS_D, UNSPECIFIED, Entry
from support.reference import E4M3, dequantise, integer_operand, pack_exponents, scale_shape

OLD_NAMES = {"lhs": "a", "rhs": "b", "out": "d", "m_indices": "grouped_layout", "batch_sizes": "ks_cpu"}
alignment = deep_gemm.get_mk_alignment_for_contiguous_layout


def aligned(x, unit):
    return x + -x % unit


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def ends_of(sizes, unit):
    return list(itertools.accumulate(sizes, lambda end, size: aligned(end, unit) + size))


def spans_of(ends, unit):
    """Each group's first index and its end. An empty group may also repeat the end before it."""
    spans = [(end if end == last else aligned(last, unit), end) for last, end in itertools.pairwise([0, *ends])]
    assert all(0 <= first <= end for first, end in spans)
    return spans


def packed(scales):
    return pack_exponents(scales.flatten(0, -2)).unflatten(0, scales.shape[:-1])


def unpacked(words):
    exponents = (words[..., None] >> torch.arange(0, 32, 8) & 0xFF).flatten(-2)
    powers = torch.where(exponents > 0, torch.exp2(exponents.double() - 127), 0).float()
    return torch.where(exponents == 0xFF, torch.nan, powers)


def turned(operand, turn=True):
    if isinstance(operand, (list, tuple)):
        return [turned(x, turn) for x in operand]
    return operand.mT if turn and operand.dim() > 1 else operand


def numbers(operand, block_rows=1):
    if isinstance(operand, torch.Tensor):
        return operand.double()
    values, scales = operand
    assert values.dtype == E4M3
    if values.numel() == 0:
        return values.double()
    shape = scale_shape(values.shape, block_rows)
    assert scales.dtype in (torch.float32, torch.int32)
    scales = unpacked(scales)[..., : shape[-1]] if scales.dtype == torch.int32 else scales
    assert scales.shape == shape
    return dequantise((values, scales), block_rows)


def weights(b, recipe=None, recipe_b=None, **others):
    if isinstance(b, torch.Tensor):
        return numbers(b)
    return numbers(b, recipe[1] if recipe else recipe_b[0] if recipe_b else 1 if b[1].dtype == torch.int32 else 128)


def result(product, d, c):
    assert product.shape == d.shape
    assert c is None or (c.dtype == d.dtype and c.shape in (d.shape, (1, d.shape[-1])))
    return product.to(d.dtype) if c is None else product.to(d.dtype) + c


def dense(layout, a, b, d, c=None, **options):
    return result(numbers(turned(a, layout[0] == "t")) @ weights(turned(b, layout[1] == "n"), **options).T, d, c)


def masked(layout, a, b, d, masked_m, **options):
    assert masked_m.shape == d.shape[:1]
    assert all(0 <= count <= d.shape[1] for count in masked_m.tolist())
    written = torch.arange(d.shape[1])[:, None] < masked_m[:, None, None]
    return torch.where(written, result(numbers(a) @ weights(b, **options).mT, d, None), d)


def by_labels(a, b, d, labels):
    """Rows labelled -1 become zeros, and those with the label None stay."""
    assert len(labels) == len(d)
    assert all(label is None or -1 <= label < len(b) for label in labels)
    choices = torch.stack([*[result(a @ matrix.T, d, None) for matrix in b], d, torch.zeros_like(d)])
    return choices[[-2 if label is None else label for label in labels], torch.arange(len(d))]


def contiguous(layout, a, b, d, grouped_layout, use_psum_layout=False, ensure_zero_padding=True, **options):
    b, labels = weights(turned(b, layout[1] == "n"), **options), grouped_layout.tolist()
    if use_psum_layout:
        assert len(labels) == len(b)
        spans, labels = spans_of(labels, alignment()), [None] * len(d)
        for group, (first, end) in enumerate(spans):
            if end > first:
                assert end <= len(d)
                gap = min(aligned(end, alignment()), len(d)) - end if ensure_zero_padding else 0
                labels[first : end + gap] = [group] * (end - first) + [-1] * gap
    return by_labels(numbers(a), b, d, labels)


def offset(layout, a, b, d, offsets, **options):
    labels, columns = [], []
    assert offsets[0] == 0
    for group, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):
        assert first <= end <= len(d)
        labels += [group] * (end - first)
        columns += [(first + 31 * group) // 32 * 32 + row for row in range(end - first)]
    spare = len(d) - len(labels)
    return by_labels(numbers((a[0], a[1].T[columns + [0] * spare])), weights(b), d, labels + [None] * spare)


def k_grouped(layout, a, b, d, ks_cpu, grouped_layout=None, c=None, use_psum_layout=False, **options):
    def groups(operand, rows):
        values, scales = (operand, None) if isinstance(operand, torch.Tensor) else operand
        depth_per_word, word = 512 if scales is not None and scales.dtype == torch.int32 else 128, 0
        for first, end in spans:
            if layout == "nt":
                part = values.flatten()[first * rows : end * rows].view(rows, end - first)
            else:
                part = values[first:end].T
                gaps.append(values[end : aligned(end, 128)].float().any() and end > first)
            assert part.shape[1] == end - first
            words, word = slice(word, word - (first - end) // depth_per_word), word - (first - end) // depth_per_word
            yield numbers(part if scales is None else (part, (scales if layout == "nt" else scales.T)[:, words]))

    if (a if isinstance(a, torch.Tensor) else a[0]).numel() == 0:
        return result(torch.zeros(d.shape), d, c)
    entries, gaps = list(ks_cpu) if layout == "nt" else grouped_layout.tolist(), []
    spans = spans_of(entries, alignment()) if use_psum_layout else spans_of(ends_of(entries, 1), 1)
    products = torch.stack([x @ y.T for x, y in zip(groups(a, d.shape[1]), groups(b, d.shape[2]), strict=True)])
    return UNSPECIFIED if any(gaps) else result(products, d, c)


def k_grouped_wgrad(layout, a, b, d, ks_cpu):
    return k_grouped(layout, (a[0], turned(a[1])), (b[0], turned(b[1])), d, ks_cpu, c=d)


@dataclass
class Maker:
    """Its methods give the arguments of a form by their newest names."""

    draw: object
    name: str
    layout: str
    parameters: list

    def __post_init__(self):
        draw, wgrad = self.draw, "wgrad" in self.name or "k_grouped" in self.name
        self.fp8, self.options = "fp8" in self.name or "fp4" in self.name, {}
        # Few formats, because a GPU compiles kernels for each.
        self.b_rows, self.packs, self.output = draw.choice(
            [(1, False, torch.float32), (1, "tn_" in self.name, torch.float32)]
            if wgrad
            else [(128, False, torch.bfloat16)] * 2
            + [(1, False, torch.float32), (1, True, torch.float32)] * ("recipe" in self.parameters or not self.fp8)
        )
        if self.fp8 and ((self.b_rows == 1 and not self.packs) or draw.chance(0.3)):
            split = "recipe_a" in self.parameters and draw.chance(0.3)
            recipes = {"recipe_a": [1, 128], "recipe_b": [self.b_rows, 128]}
            self.options = recipes if split else {"recipe": [1, self.b_rows, 128]}
        self.unscaled = draw.choice([torch.bfloat16, E4M3]) if "cublaslt" in self.name else torch.bfloat16
        self.groups, self.m, self.n = draw.randint(1, 3), draw.size(140), draw.size(18, 8)
        self.k = draw.choice([draw.size(600), draw.size(36, 16)])

    def operand(self, *shape, block_rows=1, turn=False):
        values, scales = integer_operand(shape, block_rows, "cpu")
        if not self.fp8:
            return turned(values.to(self.unscaled), turn).contiguous()
        return [x.contiguous() for x in turned([values, packed(scales) if self.packs else scales], turn)]

    def common(self, a_shape, b_groups, d_shape):
        self.k = max(self.k, len(b_groups))  # a group's matrix may not be empty
        return self.options | {
            "a": self.operand(*a_shape, self.k, turn=self.layout[0] == "t"),
            "b": self.operand(*b_groups, self.n, self.k, block_rows=self.b_rows, turn=self.layout[1] == "n"),
            **self.outputs(*d_shape, self.n),
            "expected_m": self.draw.choice([1, 20, 1000]),
        }

    def outputs(self, *shape):
        c, d = torch.randint(-9, 10, (2, *shape)).to(self.output)
        return {"d": d, "c": self.draw.choice([None, SAME_AS_D, c])}

    def sizes(self, most, unit=1):
        return [self.draw.choice([0, *(self.draw.size(most, unit) for _ in range(3))]) for _ in range(self.groups)]

    def dense(self):
        return self.common([self.m], [], [self.m])

    def masked(self):
        counts = [min(count, self.m) for count in self.sizes(self.m + 1)]
        return self.common([self.groups, self.m], [self.groups], [self.groups, self.m]) | {"masked_m": ints(counts)}

    def contiguous(self):
        unit, sizes = self.draw.choice([1, 24, 128]), self.sizes(70)
        deep_gemm.set_mk_alignment_for_contiguous_layout(unit)
        if "use_psum_layout" in self.parameters and self.draw.chance(0.5):
            table = ends_of(sizes, unit)
            m = table[-1] + self.draw.size(40)
            self.options |= {"use_psum_layout": True, "ensure_zero_padding": self.draw.chance(0.5)}
            self.options["expected_m_for_psum_layout"] = self.draw.choice([None, 20])
        else:
            table = [label for size in sizes for label in [self.draw.randint(-1, self.groups - 1)] * size]
            m = len(table)
        return self.common([m], [self.groups], [m]) | {"grouped_layout": ints(table)}

    def offset(self):
        offsets = [0, *ends_of(self.sizes(70), 1)]
        m = offsets[-1] + self.draw.size(9)
        arguments = self.common([m], [self.groups], [m])
        arguments["a"][1] = self.operand(m + 31 * self.groups, self.k, turn=True)[1]
        return arguments | {"offsets": ints(offsets, torch.int64)}

    def k_grouped(self):
        has_ends = self.layout == "tn" and self.draw.chance(0.4)
        depths = self.sizes(600) if has_ends else self.sizes(5, 128)

        def operand(rows):
            parts = [self.operand(rows, depth, turn=self.layout == "tn") for depth in depths]
            values, scales = zip(*parts, strict=True) if self.fp8 else (parts, None)
            if self.layout == "nt":
                return [torch.cat([x.flatten() for x in values]), turned(torch.cat(scales, 1), "wgrad" in self.name)]
            values = torch.cat([y for x in values for y in (x, x.new_zeros(-len(x) % 128, rows))])
            return [values, torch.cat(scales)] if self.fp8 else values

        return {
            "a": operand(self.m),
            "b": operand(self.n),
            **self.outputs(self.groups, self.m, self.n),
            "ks_cpu": None if has_ends else depths,
            "grouped_layout": ints(ends_of(depths, 128) if has_ends else depths),
            "use_psum_layout": has_ends,
            **self.options,
        }


def entry(name):
    function, layout = getattr(deep_gemm, name), re.search("_([nt]{2})(_|$)", name)[1]
    spelling = {OLD_NAMES.get(given, given): given for given in reversed(inspect.signature(function).parameters)}
    form = next(form for form in (k_grouped, masked, contiguous, offset, dense) if form.__name__ in f"{name} dense")

    def make(draw):
        arguments = getattr(Maker(draw, name, layout, list(spelling)), form.__name__)()
        return {key: value for key, value in arguments.items() if key in spelling}

    def reference(**arguments):
        if arguments["d"].numel() == 0:
            return arguments["d"]
        if name == "wgrad_gemm_fp8_fp8_fp32_nt":
            arguments |= {"c": arguments["d"], "recipe": (1, 1, 128)}
        return (k_grouped_wgrad if "k_grouped_wgrad" in name else form)(layout, **arguments)

    fixed = ("d", "masked_m", "grouped_layout", "offsets")
    fixed += ("c",) * ("cublaslt" in name) + ("a", "b") * (form is k_grouped and layout == "nt")
    return Entry(lambda **arguments: function(**{spelling[k]: v for k, v in arguments.items()}), make, reference, fixed)


ENTRIES = {name: entry(name) for name in dir(deep_gemm) if re.match(r"(?!_).*gemm_", name)}
