"""For the scale layouts, the casts and the settings: valid arguments, and what they mean in plain PyTorch."""

import dataclasses
import operator

import torch

import deep_gemm
from moego import nvfp4
from support.draws import Entry
from support.gemm_entries import aligned, alignment, ends_of, ints, packed, spans_of, unpacked
from support.reference import E4M3, bits

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1 = torch.cat([MAGNITUDES, -MAGNITUDES])
ENTRIES = {}


def entry(name, make, **options):
    """Decorates the reference of a function."""

    def register(reference):
        function = getattr(nvfp4 if name in nvfp4.__all__ else deep_gemm, name)
        ENTRIES[name] = Entry(function, make, reference, **options)
        return reference

    return register


def ceil_div(x, y):
    return -(-x // y)


def powers(*shape):
    return torch.exp2(torch.randint(-9, 10, shape).float())


def stack_of_powers(draw):
    return powers(*draw.choice([[], [draw.size(3)]]), draw.size(140), draw.size(9))


def real_matrix(draw, unit=1):
    x = torch.randn(draw.size(140), draw.size(300 // unit, unit)) * 2.0 ** draw.randint(-20, 9)
    return x.to(draw.choice([torch.bfloat16, torch.float32]))


def with_strides(result, **arguments):
    return result, [stride for size, stride in zip(result.shape, result.stride(), strict=True) if size > 1] * (
        result.numel() > 0
    )


def in_mn_major(x):
    assert x.dim() in (2, 3)
    room = x.new_empty(*x.shape[:-2], x.shape[-1], aligned(x.shape[-2], 4))
    return with_strides(room.mT[..., : x.shape[-2], :].copy_(x))


def exponent_words(scales):
    assert scales.dtype == torch.float32
    words = packed(torch.where(scales == 0, 2.0**-127, scales))
    assert torch.equal(unpacked(words)[..., : scales.shape[-1]], scales)
    return words


@entry("get_mn_major_tma_aligned_tensor", lambda draw: {"sf": stack_of_powers(draw)}, observe=with_strides)
def mn_major(sf):
    return in_mn_major(sf)


ENTRIES["get_col_major_tma_aligned_tensor"] = dataclasses.replace(
    ENTRIES["get_mn_major_tma_aligned_tensor"], call=lambda sf: deep_gemm.get_col_major_tma_aligned_tensor(x=sf)
)


def packing(draw):
    if draw.chance(0.5):
        return {"sf": stack_of_powers(draw)}
    deep_gemm.set_mk_alignment_for_contiguous_layout(draw.choice([1, 24, 128]))
    ends = ends_of([draw.size(50) for _ in range(draw.size(3))], alignment())
    return {"sf": powers(max(ends, default=0) + draw.size(9), draw.size(9)), "psum_layout": ints(ends)}


@entry("get_mn_major_tma_aligned_packed_ue8m0_tensor", packing, fixed_strides=("psum_layout",), observe=with_strides)
def mn_major_packed(sf, psum_layout=None):
    kept = torch.full((sf.shape[-2], 1), psum_layout is None)
    for first, end in spans_of(psum_layout.tolist(), alignment()) if psum_layout is not None and sf.numel() else ():
        assert end == first or end <= len(kept)
        kept[first:end] = True
    return in_mn_major(exponent_words(torch.where(kept, sf, 0)))


def k_grouped_packing(draw):
    gran_k, has_ends = draw.choice([32, 128]), draw.chance(0.5)
    sizes = [draw.size(700) for _ in range(draw.size(3))]
    return {
        "sf": powers(sum(ceil_div(size, gran_k) for size in sizes), draw.size(40)),
        "grouped_layout": ints(ends_of(sizes, 128) if has_ends else sizes),
        "ks_cpu": draw.choice([None, [aligned(size, 128) for size in sizes]]) if has_ends else sizes,
        "gran_k": gran_k,
        "k_alignment": 128,
        "use_psum_layout": has_ends,
    }


@entry("get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor", k_grouped_packing, fixed_strides=("grouped_layout",))
def k_grouped_packed(sf, grouped_layout, ks_cpu, gran_k, k_alignment, use_psum_layout):
    k_alignment = alignment() if k_alignment is None else k_alignment
    sizes, ks_cpu = grouped_layout.tolist(), [] if ks_cpu is None else list(ks_cpu)
    rows = sum(ceil_div(k, 4 * gran_k) for k in ks_cpu)
    if use_psum_layout and not ks_cpu:
        rows = (len(sf) + 3 * len(sizes)) // 4
    want, first, word = torch.zeros(rows, sf.shape[1], dtype=torch.int32), 0, 0
    if want.numel() == 0:
        return want
    for size in [end - start for start, end in spans_of(sizes, k_alignment)] if use_psum_layout else sizes:
        owned = ceil_div(size, gran_k)
        assert size >= 0
        assert first + owned <= len(sf)
        want[word : word + ceil_div(owned, 4)] = exponent_words(sf[first : first + owned].T).T
        first, word = first + owned, word + ceil_div(owned, 4)
    return want


def transforming(draw):
    groups, mn, k = draw.choice([[], [draw.size(3)]]), draw.size(300), draw.size(700)
    block = draw.choice([[1, 128], [128, 128], [1, 32], [32, 128]])
    sf = powers(*groups, ceil_div(mn, block[0]), ceil_div(k, block[1]))
    if block[0] == 1 and draw.chance(0.3):
        sf, _ = in_mn_major(packed(sf))
    recipe = draw.choice([{"recipe": block}, {"recipe": [1, *block]}, {"recipe": [block[0], 1, block[1]], "is_sfa": 1}])
    return {"sf": sf, "mn": mn, "k": k, "num_groups": (*groups, None)[0], "disable_ue8m0_cast": False, **recipe}


@entry("transform_sf_into_required_layout", transforming, fixed_strides=("sf",), observe=with_strides)
def transformed(sf, mn, k, recipe, num_groups, disable_ue8m0_cast, is_sfa=None):
    rows, depth = recipe[0] if is_sfa else recipe[-2], recipe[-1]
    words = ceil_div(k, depth * (4 if sf.dtype == torch.int32 else 1))
    assert sf.shape == (*[num_groups] * (num_groups is not None), ceil_div(mn, rows), words)
    if sf.dtype == torch.int32 or (rows, depth) == (1, 128):
        return in_mn_major(sf)
    if (rows, depth) == (128, 128):
        return with_strides(sf)
    return mn_major_packed(sf[..., torch.arange(mn) // rows, :])


def rounded_up(x):
    return torch.exp2(x.cpu().double().abs().log2().ceil().clamp(-126, 127)).float().to(x.device)


entry("ceil_to_ue8m0", lambda draw: {"x": real_matrix(draw)})(lambda x: rounded_up(x.float()))
entry("pack_ue8m0_to_int", lambda draw: {"x": powers(draw.size(9), draw.size(5, 4))})(
    lambda x: exponent_words(x[None])[0]
)
entry("unpack_ue8m0_from_int", lambda draw: {"packed_sf": packed(stack_of_powers(draw))})(
    lambda packed_sf: unpacked(torch.atleast_1d(packed_sf))
)


def cast(x, block, use_ue8m0, largest=448, divides=False):
    """`block` is the extent of a scale in each dimension. Gives the scaled values before their rounding."""
    shape, owners = [], torch.zeros((), dtype=torch.int64, device=x.device)
    for size, extent in zip(x.shape, block, strict=True):
        shape.append(1 if extent is None else ceil_div(size, extent))
        owners = owners[..., None] * shape[-1] + torch.arange(size, device=x.device) // min(extent or size, size or 1)
    floor = torch.full(shape, 1e-4, device=x.device).flatten()
    scales = floor.scatter_reduce(0, owners.flatten(), x.abs().float().flatten(), "amax") / largest
    scales = torch.where(scales.isinf(), torch.nan, rounded_up(scales) if use_ue8m0 else scales)
    return x / scales[owners] if divides else x * (1 / scales[owners]), scales.view(shape)


def casting(draw, unit=1):
    return {"x": real_matrix(draw, unit), "use_ue8m0": draw.chance(0.5), "gran_k": draw.choice([1, 32, 128, 128])}


def token_casting(draw):
    if draw.chance(0.7):
        return casting(draw, 2)
    return {"x": real_matrix(draw, 32), "use_ue8m0": True, "gran_k": 32, "use_packed_ue8m0": True}


def to_fp8(x, block, use_ue8m0, divides=False):
    scaled, scales = cast(x, block, use_ue8m0, divides=divides)
    return scaled.to(E4M3), scales


def padded_words(scales):
    return exponent_words(torch.cat([scales, torch.ones(len(scales), -scales.shape[1] % 4)], 1))


@entry("per_token_cast_to_fp8", token_casting, on_device=True)
def per_token(x, use_ue8m0, gran_k, use_packed_ue8m0=False):
    values, scales = to_fp8(x, (1, gran_k), use_ue8m0, divides=True)
    return values, padded_words(scales.cpu()) if use_packed_ue8m0 else scales


entry("per_channel_cast_to_fp8", casting, on_device=True)(
    lambda x, use_ue8m0, gran_k: to_fp8(x, (gran_k, 1), use_ue8m0)
)
entry("per_block_cast_to_fp8", casting, on_device=True)(
    lambda x, use_ue8m0, gran_k: to_fp8(x, (gran_k, gran_k), use_ue8m0)
)


def custom_casting(draw):
    x = torch.randn([draw.size(6) for _ in range(draw.randint(1, 4))]).bfloat16()
    return {"x": x, "dims": [dim - draw.choice([0, x.dim()]) for dim in range(x.dim()) if draw.chance(0.5)]} | {
        "use_ue8m0": draw.chance(0.5)
    }


@entry("per_custom_dims_cast_to_fp8", custom_casting, on_device=True)
def per_custom_dims(x, dims, use_ue8m0):
    kept = [range(x.dim())[dim] for dim in dims]
    values, scales = to_fp8(x, [1 if dim in kept else None for dim in range(x.dim())], use_ue8m0)
    return values, scales.squeeze()


def paired(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def unpaired(pairs):
    pairs = pairs.view(torch.uint8).long()
    return torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@entry("per_token_cast_to_fp4", token_casting, on_device=True)
def per_token_fp4(x, use_ue8m0, gran_k, use_packed_ue8m0=False):
    scaled, scales = (each.cpu() for each in cast(x, (1, gran_k), use_ue8m0, largest=6))
    distances = (scaled.abs().double()[..., None] - MAGNITUDES).abs() + torch.arange(8) % 2 * 1e-12  # ties to even
    nearest = distances.argmin(2)
    if use_packed_ue8m0:
        scales = padded_words(scales)
    return paired(nearest + 8 * ((scaled < 0) & (nearest > 0))).view(torch.int8), scales


def casting_back(draw):
    pairs, gran_k, packs = random_bytes(draw.size(9), draw.size(300)), draw.choice([32, 128]), draw.chance(0.5)
    sf = powers(len(pairs), ceil_div(2 * pairs.shape[1], gran_k))
    return {"packed": pairs, "sf": packed(sf) if packs else sf, "gran_k": gran_k, "use_packed_ue8m0": packs}


@entry("cast_back_from_fp4", casting_back)
def cast_back(packed, sf, gran_k, use_packed_ue8m0):
    return scaled_back(E2M1[unpaired(packed)], sf, gran_k, use_packed_ue8m0)


def casting_back_from_fp8(draw):
    arguments = casting_back(draw)
    return {"x_fp8": (50 * E2M1[unpaired(arguments.pop("packed"))]).to(E4M3), **arguments}


@entry("cast_back_from_fp8", casting_back_from_fp8)
def cast_back_from_fp8(x_fp8, sf, gran_k, use_packed_ue8m0):
    return scaled_back(x_fp8.float(), sf, gran_k, use_packed_ue8m0)


def scaled_back(values, sf, gran_k, use_packed_ue8m0):
    return values * (unpacked(sf) if use_packed_ue8m0 else sf)[:, [i // gran_k for i in range(values.shape[1])]]


entry("transpose_packed_fp4", lambda draw: {"a": random_bytes(draw.size(9, 2), draw.size(9)).view(torch.int8)})(
    lambda a: paired(unpaired(a).T).view(a.dtype)
)


def nvfp4_scale_bytes(scales, rows):
    """`[matrices, rows, blocks]`. Exponents lie in the first quarter of their tensor's memory."""
    size = scales.numel()
    places = scales.as_strided((size,), (1,)).view(torch.uint8).as_strided(scales.shape, scales.stride())
    return places.permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3)[:, :rows]


def global_scale(draw):
    return torch.full(draw.choice([(), (1,), (2, 2)]), draw.choice([1.0, 37.3]))


def nvfp4_casting(draw):
    x = torch.randn(draw.size(3), draw.size(140), draw.size(3, 64)).bfloat16()
    return {"x": x, "global_scale": global_scale(draw), "use_ue8m0_for_sf": draw.chance(0.5)}


@entry(
    "quantize",
    nvfp4_casting,
    fixed_strides=("x",),
    observe=lambda result, x, **others: (result[0].permute(2, 0, 1), nvfp4_scale_bytes(result[1], x.shape[1])),
)
def nvfp4_quantised(x, global_scale, use_ue8m0_for_sf):
    blocks, g = x.float().unflatten(2, (x.shape[2] // 16, 16)), global_scale.flatten()[0]
    sixth = blocks.abs().amax(3, keepdim=True) * (1 / torch.tensor(6.0))
    if use_ue8m0_for_sf:
        scales, gain = (rounded_up(sixth).log2() + 127).to(torch.uint8), 1 / rounded_up(sixth)
    else:
        rounded = (g * sixth).clamp(max=448).to(E4M3)
        scales, gain = bits(rounded), torch.where(rounded.float() > 0, 1 / (rounded.float() * (1 / g)), 0)
    scaled = (blocks * gain).flatten(2)
    distances = (scaled.abs().double()[..., None] - MAGNITUDES).abs() + torch.arange(8) % 2 * 1e-12  # ties to even
    return paired(distances.argmin(3) + 8 * scaled.signbit()), scales.squeeze(3)


def nvfp4_casting_back(draw):
    matrices, rows, groups, exponents = draw.size(3), draw.size(140), draw.size(3), draw.chance(0.5)
    scales = torch.randint(100, 127, (matrices, ceil_div(rows, 128), groups, 32, 4, 4))
    return {
        "data": random_bytes(matrices, rows, 32 * groups).permute(1, 2, 0),
        "scales": ((scales * 0x01000101 + 0x6F0000).int() if exponents else scales.to(E4M3)).permute(3, 4, 1, 5, 2, 0),
        "global_scale": global_scale(draw),
    }


@entry("dequantize", nvfp4_casting_back, fixed_strides=("data", "scales"))
def nvfp4_dequantised(data, scales, global_scale):
    codes = nvfp4_scale_bytes(scales, len(data))
    if scales.dtype == torch.int32:
        factors = torch.where(codes > 0, torch.exp2(codes.float() - 127), 1)
    else:
        factors = codes.view(E4M3).float() / global_scale.flatten()[0]
    return (E2M1[unpaired(data.permute(2, 0, 1))] * factors.repeat_interleave(16, 2)).bfloat16()


def two_counts(draw):
    return {"x": draw.size(2**40), "y": draw.randint(1, 300)}


# These two are bare arithmetic, which callers also apply to tensors and to symbolic sizes.
entry("ceil_div", two_counts, makes_mistakes=False)(ceil_div)
entry("align", two_counts, makes_mistakes=False)(lambda x, y: aligned(x, y))
entry("get_tma_aligned_size", lambda draw: {"x": draw.size(2**40), "element_size": draw.choice([1, 2, 4, 16])})(
    lambda x, element_size: aligned(x * element_size, 16) // element_size
)
entry("get_theoretical_mk_alignment_for_contiguous_layout", lambda draw: {"expected_m": draw.size(999)})(
    lambda expected_m: 128
)

entry("get_num_locality_domains", lambda draw: {})(lambda: 1)
entry("is_localization_available", lambda draw: {})(lambda: False)
entry("is_localized", lambda draw: {"t": real_matrix(draw)})(lambda t: False)


def setting(setter, parameter, values, meaning, *getters):
    """The setter's entry reads the first getter back, and a getter's entry calls the setter first."""

    def set_and_get(getter):
        def call(**arguments):
            getattr(deep_gemm, setter)(**arguments)
            return getter and getattr(deep_gemm, getter)()

        return Entry(call, lambda draw: {parameter: draw.choice(values)}, lambda **given: meaning(given[parameter]))

    ENTRIES.update({setter: set_and_get((*getters, None)[0])} | {getter: set_and_get(getter) for getter in getters})


def within(low, high, zero=0):
    return lambda value: range(high + 1)[range(low, high + 1).index(operator.index(value)) + low] or zero


def sms(value):
    most = torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 132
    return within(0, most, zero=most)(value)


setting("set_num_sms", "num_sms", [0, 1, 31], sms, "get_num_sms")
setting("set_tc_util", "tc_util", [0, 1, 100], within(0, 100, zero=100), "get_tc_util")
setting("set_pdl", "enable_pdl", [False, True], bool, "get_pdl")
setting("use_deterministic_algorithms", "flag", [False, True], bool, "get_deterministic_algorithms")
setting("set_compile_mode", "mode", [0, 1], within(0, 1), "get_compile_mode")
setting("set_ignore_compile_dims", "ignore", [False, True], lambda value: None)
setting("set_block_size_multiple_of", "multiple", [1, 64, (128, 16)], lambda value: None)
setting(
    "set_mk_alignment_for_contiguous_layout",
    "alignment",
    [1, 24, 2**30],
    within(1, 2**30),
    *(f"get_{side}_alignment_for_contiguous_layout" for side in ("mk", "m", "k")),
)
