"""One device's experts: tokens are packed by expert, pass two GEMMs, and are summed back."""

from typing import NamedTuple

import torch

from moego._runtime.constants import K_GROUPED_PSUM, ONE_BLOCK_PER_SM, PSUM, ZERO_GAPS
from moego._runtime.core import core
from moego._runtime.gemm import TRANSPOSE_A, TRANSPOSE_B, Grouping, bf16_operands, fp8_operands, run
from moego._runtime.outputs import Rows, empty_rows, empty_scales
from moego._runtime.settings import overlaps_launches
from moego._runtime.swiglu import Operand, run_gated

ALIGNMENT = 4  # of an expert's first row, so that its scales start on 16 bytes
K_ALIGNMENT = 128  # where rows are the K of a weight gradient


class Experts(NamedTuple):
    gate_up: torch.Tensor
    gate_up_scales: torch.Tensor | None
    down: torch.Tensor
    down_scales: torch.Tensor | None
    limit: float


class Routing(NamedTuple):
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor
    slots: int = 0  # that have an expert, if the host knows
    expected_slots: int = 0  # a guess, if it does not
    arrived: torch.Tensor | None = None  # int32 [1]: only so many tokens are in use. For the forward pass alone

    def likely_slots(self) -> int:
        return self.slots or self.expected_slots or self.topk_idx.numel()


def _operand(values: torch.Tensor, scales: torch.Tensor | None) -> Operand:
    return values if scales is None else (values, scales)


def empty_room(count: int, tokens: torch.Tensor, experts: Experts) -> tuple[torch.Tensor, Rows]:
    """Room for BF16 results, and at its start for the rows. Overwriting those spares L2 from writing them back."""
    hidden, device = tokens.shape[1], tokens.device
    room = torch.empty(count, hidden, dtype=torch.bfloat16, device=device)
    if experts.down_scales is None:
        return room, (room, None)
    return room, (room.view(torch.float8_e4m3fn).view(2 * count, hidden)[:count], empty_scales(count, hidden, device))


def _pack(
    tokens: Rows, routing: Routing, experts: Experts, alignment: int
) -> tuple[torch.Tensor, Rows, torch.Tensor, torch.Tensor]:
    """Returns `empty_room` with its rows filled in, each slot's row, and each expert's end row."""
    inputs = *tokens, routing.topk_idx, len(experts.down), alignment, routing.slots
    (room, rows), device = empty_room(core.FastPlanPacking(*inputs), tokens[0], experts), tokens[0].device
    positions, ends, scratch = (
        torch.empty(shape, dtype=torch.int32, device=device)
        for shape in (routing.topk_idx.shape, (len(experts.down),), (routing.topk_idx.numel() + len(experts.down),))
    )
    outputs = *rows, positions, ends, scratch
    core.PackRows(*inputs, alignment == K_ALIGNMENT, *outputs, routing.arrived, overlaps_launches())
    return room, rows, positions, ends


def _sum(
    rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor | None, arrived: torch.Tensor | None = None
) -> torch.Tensor:
    sums = rows.new_empty(len(positions), rows.shape[1])
    core.SumRows(rows, positions, weights, sums, arrived, overlaps_launches())
    return sums


def _grouping(slots: int, ends: torch.Tensor) -> Grouping:
    return PSUM, ends, -(-slots // len(ends))


def multiply(rows: Rows, ends: torch.Tensor, likely_slots: int, experts: Experts, results: torch.Tensor) -> None:
    """Passes packed rows through their experts."""
    grouping = _grouping(likely_slots, ends)
    activations = empty_rows(len(results), experts.down.shape[2], rows[1] is not None, results.device)
    gate_up = _operand(experts.gate_up, experts.gate_up_scales)
    run_gated(_operand(*rows), gate_up, _operand(*activations), grouping, experts.limit, False, ALIGNMENT)
    if experts.down_scales is None:
        operands = bf16_operands(ONE_BLOCK_PER_SM, activations[0], experts.down)
    else:
        operands = fp8_operands(ONE_BLOCK_PER_SM, activations, (experts.down, experts.down_scales))
    run(operands, None, results, *grouping, alignment=ALIGNMENT)


def forward(tokens: Rows, routing: Routing, experts: Experts) -> torch.Tensor:
    results, rows, positions, ends = _pack(tokens, routing, experts, ALIGNMENT)
    multiply(rows, ends, routing.likely_slots(), experts, results)
    return _sum(results, positions, routing.topk_weights, routing.arrived)


def backward(
    tokens: torch.Tensor, gradients: torch.Tensor, routing: Routing, experts: Experts, trains_experts: bool
) -> list[torch.Tensor]:
    """The gradients of BF16 tokens, of their weights and, if asked, of the experts. It recomputes the first GEMM."""
    rows, _, positions, ends = _pack((tokens, None), routing, experts, K_ALIGNMENT)
    row_gradients, *_ = _pack((gradients, None), routing, experts, K_ALIGNMENT)

    def by_rows(flags: int, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        d = a.new_empty(len(a), b.shape[2 if flags else 1])
        operands = bf16_operands(flags | ZERO_GAPS, a, b)
        run(operands, None, d, *_grouping(routing.likely_slots(), ends), alignment=K_ALIGNMENT)
        return d

    def along_k(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        d = a.new_empty(len(ends), a.shape[1], b.shape[1])
        run(
            bf16_operands(TRANSPOSE_A | TRANSPOSE_B, a, b),
            None,
            d,
            K_GROUPED_PSUM,
            ends,
            0,
            "[]",
            alignment=K_ALIGNMENT,
        )
        return d

    gate_up, activations = by_rows(0, rows, experts.gate_up), by_rows(TRANSPOSE_B, row_gradients, experts.down)
    weight_gradients = torch.empty_like(routing.topk_weights)
    # The first becomes its own gradient, and the second the weighted activations.
    rewritten = gate_up, activations
    core.ActivateBackward(
        *rewritten, positions, routing.topk_weights, weight_gradients, experts.limit, overlaps_launches()
    )
    results = [_sum(by_rows(TRANSPOSE_B, gate_up, experts.gate_up), positions, None), weight_gradients]
    return results + ([along_k(gate_up, rows), along_k(row_gradients, activations)] if trains_experts else [])
