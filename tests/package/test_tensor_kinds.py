"""Tensors whose values are not plainly in their own storage, and calls that are being traced."""

import functools
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import deep_gemm
from moego._runtime import tensors
from support.programs import run_python, run_ranks
from support.ranks import Shape, World


def operands(device, rows=8):
    a, b = (torch.randint(-3, 4, shape).bfloat16().to(device) for shape in ((rows, 64), (16, 64)))
    return a, b, torch.zeros(rows, 16, dtype=torch.bfloat16, device=device)


def product(a, b):
    return (a.float() @ b.float().T).bfloat16()


def multiply(a, b):
    d = torch.empty(8, 16, dtype=torch.bfloat16, device=b.device)
    deep_gemm.bf16_gemm_nt(a, b, d)
    return d


class Wrapper(torch.Tensor):
    """Like the tensors of torchao, or a DTensor."""

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device, **layout)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


class Loaded(torch.nn.Parameter):
    """Like vLLM's parameters."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def with_storage_of(share):
    def resize(tensor):
        storage = tensor.untyped_storage()
        storage.resize_(int(share * storage.nbytes()))
        return tensor

    return resize


REFUSED = {
    "wrapper": (Wrapper, "has type Wrapper, which defines __torch_dispatch__"),
    "fake": (lambda tensor: FakeTensorMode().from_tensor(tensor), "has type FakeTensor"),
    "functional": (torch._to_functional_tensor, "is wrapped by a transform"),
    "negated": (torch._neg_view, "is lazily negated"),
    "zero": (lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype, device=t.device), "is a ZeroTensor"),
    "freed": (with_storage_of(0), "has a storage of 0 bytes"),
    "shrunk": (with_storage_of(0.999), "has a storage of [1-9]"),
    "freed-in-a-collective": (lambda tensor: AsyncCollectiveTensor(with_storage_of(0)(tensor)), "has a storage of 0"),
}


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("first_row", [0, 4])
@pytest.mark.parametrize("name", ["a", "d"])
def test_a_tensor_without_plain_values_is_refused_by_name(device, kind, first_row, name):
    (a, b, d), (convert, message) = operands(device), REFUSED[kind]
    arguments = {"a": a[first_row:], "b": b, "d": d[first_row:]}
    arguments[name] = convert(arguments[name])
    with pytest.raises(TypeError, match=f"^{name} {message}"):
        deep_gemm.bf16_gemm_nt(*arguments.values())


def test_a_conjugated_tensor_is_refused():
    _, b, d = operands("cpu")
    with pytest.raises(TypeError, match=r"^a is lazily conjugated"):
        deep_gemm.bf16_gemm_nt(torch.ones(8, 64, dtype=torch.complex64).conj(), b, d)


@pytest.mark.parametrize(
    "transform",
    [lambda f: lambda a: torch.vmap(f)(a[None]), torch.func.grad, torch.func.functionalize],
    ids=["vmap", "grad", "functionalize"],
)
def test_a_transform_s_wrapper_is_refused(transform):
    a, b, d = operands("cpu")
    with pytest.raises(TypeError, match=r"^a is wrapped by a transform"):
        transform(lambda a: deep_gemm.bf16_gemm_nt(a, b, d))(a)


@pytest.mark.parametrize(
    "convert",
    [torch.nn.Parameter, Loaded, AsyncCollectiveTensor, torch._lazy_clone],
    ids=["parameter", "subclass", "collective", "copy-on-write"],
)
def test_inputs_and_outputs_that_have_their_values_work(device, convert):
    a, b, d = operands(device)
    output = convert(d[4:])
    deep_gemm.bf16_gemm_nt(convert(a)[4:], convert(b), output)
    assert torch.equal(output, product(a[4:], b))


def test_a_tensor_with_no_elements_needs_no_storage(device):
    a, b, d = operands(device)
    d.fill_(5)
    empty = a[4:4]
    a.untyped_storage().resize_(0)
    deep_gemm.bf16_gemm_nt(empty, b, d[4:4])
    assert (d == 5).all()


def test_a_real_collective_s_result_is_waited_for(device):
    run_ranks("building_processes", "functional_collectives", "aa", device)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_collective_s_result_may_be_passed_on_by_a_compiled_function():
    compiled = torch.compile(lambda a, b, d: deep_gemm.bf16_gemm_nt(a, b, d), backend="aot_eager")
    a, b, d = operands("cpu")
    compiled(AsyncCollectiveTensor(a)[4:], AsyncCollectiveTensor(b), AsyncCollectiveTensor(d)[4:])
    assert torch.equal(d[4:], product(a[4:], b))


def test_a_refused_tensor_leaves_the_ranks_in_step(device):
    world = World(Shape(), device)
    batches = world.shape.batches(device, 8)
    batches[1].x = Wrapper(batches[1].x)
    errors = world.errors(lambda r, buffer: buffer.low_latency_dispatch(batches[r].x, batches[r].topk_idx, 8, 8))
    assert "rank 1 rejected" in errors[0]
    assert errors[1].startswith("x has type Wrapper")
    world.round_trip()


def test_the_shim_knows_plain_tensors_on_this_pytorch(device):
    """Or else every call would be many times slower."""
    keys = torch._C._dispatch_keys(torch.ones(1, device=device)).raw_repr()
    assert keys & ~tensors.find_fields().plain_keys == 0


def test_the_first_call_may_come_under_a_transform_or_a_mode():
    script = """
import torch, deep_gemm
from moego._runtime import tensors
from torch._subclasses.fake_tensor import FakeTensorMode
found = []
with FakeTensorMode(), torch.device("meta"), torch.inference_mode():
    found.append(tensors.find_fields())
torch.func.grad(lambda x: (found.append(tensors.find_fields()), x.sum())[1])(torch.ones(1))
if hasattr(torch.jit, "trace"):
    torch.jit.trace(lambda x: (found.append(tensors.find_fields()), x + 1)[1], torch.ones(1), check_trace=False)
assert set(found) == {tensors.find_fields()} != {tensors.Fields()}, found

tensors.find_fields = lambda: tensors.Fields()  # as on a PyTorch whose layout is unknown
a, d = torch.ones(8, 64).bfloat16(), torch.empty(8, 8).bfloat16()
deep_gemm.bf16_gemm_nt(a, a, d)
print(d.unique().tolist())
"""
    assert run_python("-c", script).stdout == "[64.0]\n"


def jit_trace(function, *inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch no longer has torch.jit.trace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(function, inputs, check_trace=False)


TRACERS = {
    "jit": jit_trace,
    "make_fx": lambda function, *inputs: make_fx(function)(*inputs),
    "pre_dispatch": lambda function, *inputs: make_fx(function, pre_dispatch=True)(*inputs),
}

multiply_operator = torch.library.custom_op(
    "moego_tests::multiply", multiply, mutates_args=(), schema="(Tensor a, Tensor b) -> Tensor"
)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_call_raises_unless_it_is_inside_an_operator(device, tracer):
    (a, b, _), other = operands(device), operands(device)[0]
    with pytest.raises(RuntimeError, match="is being traced"):
        TRACERS[tracer](multiply, a, b)
    graph = TRACERS[tracer](lambda a, b: multiply_operator(a, b), a, b)
    assert torch.equal(graph(other, b), product(other, b))


@pytest.mark.parametrize("function", [multiply, multiply_operator], ids=["raw", "operator"])
def test_modes_that_only_watch_do_not_stop_a_call(device, function):
    a, b, _ = operands(device)
    policy = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    assert torch.equal(checkpoint.checkpoint(function, a, b, use_reentrant=False, context_fn=policy), product(a, b))
    with FlopCounterMode(display=False), torch.device(device):
        result = function(a, b)
    assert torch.equal(result, product(a, b))
