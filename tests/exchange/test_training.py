"""Gradients through normal mode, called as Megatron-Core calls it and through moego's own functions."""

import pytest
import torch

import deep_ep
import moego
from support import normal
from support.ranks import Shape


def overlapped(call, *arguments, **named):
    named.setdefault("previous_event", deep_ep.EventOverlap(deep_ep.EventHandle()))
    *results, event = call(*arguments, async_finish=True, allocate_on_comm_stream=True, **named)
    event.current_stream_wait()
    return *results, event


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, buffer, experts, x, topk_idx, probs):
        per_rank, per_host, per_expert, in_rank, event = overlapped(buffer.get_dispatch_layout, topk_idx, experts)
        rows, chosen, weights, _, handle, _ = overlapped(
            buffer.dispatch,
            x,
            topk_idx=topk_idx,
            topk_weights=probs,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_host,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            previous_event=event,
        )
        ctx.buffer, ctx.handle = buffer, handle
        return rows, chosen, weights, handle

    @staticmethod
    def backward(ctx, rows, _chosen, weights, _handle):
        x, probs, _ = overlapped(ctx.buffer.combine, rows.contiguous(), ctx.handle, topk_weights=weights.float())
        return None, None, x, None, probs


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, buffer, rows, handle):
        ctx.buffer, ctx.handle = buffer, handle
        return overlapped(buffer.combine, rows, handle=handle)[0]

    @staticmethod
    def backward(ctx, gradient):
        rows, _, _, _, _, _ = overlapped(ctx.buffer.dispatch, gradient.contiguous(), handle=ctx.handle)
        return None, rows, None


def experts_output(rows, chosen, weights, first_expert):
    """Expert `e` multiplies by `1 + e / 8`."""
    return rows * (weights * (1 + (chosen + first_expert) / 8) * (chosen >= 0)).sum(1, keepdim=True)


@pytest.mark.parametrize("moego_s_own", [False, True])
@pytest.mark.parametrize("hosts", [None, "aab"])
def test_two_layers_backward_with_an_empty_rank(device, hosts, moego_s_own):
    world = normal.World(Shape(3, experts=6, hosts=hosts), device)
    layers = [world.batches(40, 0, 17) for _ in range(2)]
    targets = [torch.randn_like(batch.x) for batch in layers[0]]

    def gradients(rank, layer, dtype):
        leaves = [
            t.detach().requires_grad_() for t in (layers[0][rank].x.to(dtype), *(b[rank].weights for b in layers))
        ]
        x = leaves[0]
        for batches, probs in zip(layers, leaves[1:], strict=True):
            x = layer(x, batches[rank].topk_idx, probs)
        with torch.autograd.set_multithreading_enabled(False):  # ranks in one process would share the GPU's thread
            return torch.autograd.grad(x, leaves, targets[rank].to(dtype))

    def exchanged(rank, buffer):
        def layer(x, topk_idx, probs):
            if moego_s_own:
                rows, chosen, weights, _, handle = moego.dispatch(buffer, x, topk_idx, probs, 6)
                return moego.combine(buffer, experts_output(rows, chosen, weights, 2 * rank).bfloat16(), handle)
            rows, chosen, weights, handle = Dispatch.apply(buffer, 6, x, topk_idx, probs)
            return Combine.apply(buffer, experts_output(rows, chosen, weights, 2 * rank).bfloat16(), handle)

        return gradients(rank, layer, torch.bfloat16)

    def local(x, topk_idx, probs):
        return experts_output(x, topk_idx, probs, 0).to(x.dtype)

    [alone] = normal.World(Shape(1, experts=6), device).buffers
    for rank in range(3):
        exchanged(rank, alone)  # loads PyTorch's kernels, which later would wait for a peer's
    for rank, got in enumerate(world.together(exchanged)):
        world.buffers[rank].synchronize()
        for ours, want in zip(got, gradients(rank, local, torch.float32), strict=True):
            assert ours.shape == want.shape
            assert (ours - want).norm() <= 0.02 * want.norm()


@pytest.mark.gpu
def test_a_backward_pass_follows_a_copy_that_was_queued_after_its_event():
    world, received = normal.World(Shape(ranks=1), "cuda"), []
    [buffer], [batch] = world.buffers, world.batches(8)
    batch.topk_idx.fill_(0)
    handle = normal.send(world.shape, buffer, batch)[4]

    def dispatch_late_copy(gradient):
        copy, event = torch.zeros_like(gradient), deep_ep.EventOverlap(deep_ep.EventHandle())
        torch.cuda._sleep(50_000_000)
        received.append(overlapped(buffer.dispatch, copy.copy_(gradient), handle=handle, previous_event=event)[0])

    x = batch.x.clone().requires_grad_()
    x.register_hook(dispatch_late_copy)
    for _ in range(3):  # the first loads kernels and allocates, which may wait for the GPU
        gradient = torch.randn_like(x)
        x.backward(gradient)
        assert torch.equal(received.pop(), gradient)
