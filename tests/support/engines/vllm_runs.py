"""The ways in which the tests run vLLM, and the calls that each must make."""

import json
from dataclasses import dataclass, field

from support.engines.checkpoints import DeepseekV32, Qwen3
from support.engines.jobs import Job
from support.engines.loopback import HOST, free_ports
from support.engines.tracing import BUNDLED_DEEP_GEMM

CHECKPOINTS = {"qwen": Qwen3(), "v32": DeepseekV32(attention_gain=3)}
PROMPT_LENGTHS = {"qwen": [700, 5, 33, 200, *range(17, 37)], "v32": [3000, 2600, 40, 300]}

VARIABLES = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "EP_DISABLE_GIN": "1", "VLLM_DEEPEP_BUFFER_SIZE_MB": "1024"}
# A warm-up would have nvcc compile far more kernels than the prompts need.
BUNDLED = {"MOEGO_DEEP_GEMM": "0", "VLLM_DEEP_GEMM_WARMUP": "skip"}
# vLLM looks for nvcc only in CUDA_HOME if that is set, and a job's own folder has none.
NO_NVCC = {"CUDA_HOME": "."}

GRAPH_SIZES = [1, 8, 32]
DECODE_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": GRAPH_SIZES}
QUICK_START = {"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False, "enable_jit_warmup": False}
ARGUMENTS = {
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 2048,
    "seed": 0,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.04,
    "enable_prefix_caching": False,
    "disable_log_stats": True,
    "compilation_config": DECODE_GRAPHS,
    "kernel_config": QUICK_START,
}
DEEP_GEMM_EXPERTS = {"kernel_config": QUICK_START | {"moe_backend": "deep_gemm"}}
LOW_LATENCY = {"enable_expert_parallel": True, "all2all_backend": "deepep_low_latency", "max_num_batched_tokens": 256}
HIGH_THROUGHPUT = DEEP_GEMM_EXPERTS | {
    "enable_expert_parallel": True,
    "all2all_backend": "deepep_high_throughput",
    "enforce_eager": True,  # vLLM turns graphs off for this backend only when it compiles
    "compilation_config": {"mode": 0},
}
V2 = DEEP_GEMM_EXPERTS | {"enable_expert_parallel": True, "all2all_backend": "deepep_v2"}
TENSOR_PARALLEL = {
    "tensor_parallel_size": 2,
    "distributed_executor_backend": "external_launcher",  # which lets two ranks have one GPU
    "disable_custom_all_reduce": True,
}
ONLY_NCCL_IN_ONE_PROCESS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}
DUAL_BATCH = {"enable_dbo": True, "dbo_decode_token_threshold": 4, "dbo_prefill_token_threshold": 16}

EXCHANGE_CALLS = {
    None: [],
    "deepep_low_latency": ["Buffer.low_latency_dispatch", "Buffer.low_latency_combine"],
    "deepep_high_throughput": ["Buffer.dispatch", "Buffer.combine"],
    "deepep_v2": ["ElasticBuffer.dispatch", "ElasticBuffer.combine"],
}


def compiled(graph_sizes):
    return {"compilation_config": {"cudagraph_capture_sizes": graph_sizes}}


@dataclass
class Generation:
    model: str
    arguments: dict
    variables: dict = field(default_factory=dict)
    gemm_library: str | None = "deep_gemm"
    more_prompts: tuple = ()  # their lengths

    @property
    def backend(self):
        return self.arguments.get("all2all_backend")

    def job(self, folder, checkpoint):
        variables_by_rank = [VARIABLES | self.variables]
        if self.backend:
            group = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_IP": HOST, "VLLM_DP_MASTER_PORT": str(free_ports())}
            variables_by_rank = [VARIABLES | self.variables | group | on_the_first_gpu(rank) for rank in range(2)]
        if self.arguments.get("tensor_parallel_size"):
            group = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": HOST, "MASTER_PORT": str(free_ports())}
            own = [{"RANK": str(rank), "NCCL_HOSTID": f"rank-{rank}"} for rank in range(2)]
            variables_by_rank = [VARIABLES | self.variables | ONLY_NCCL_IN_ONE_PROCESS | group | of for of in own]
        lengths = [*PROMPT_LENGTHS[self.model], *self.more_prompts]
        arguments = lengths, ARGUMENTS | self.arguments | {"model": str(checkpoint)}
        return Job(folder, "vllm_generate", map(json.dumps, arguments), variables_by_rank, len(variables_by_rank))

    def expected_calls(self):
        calls = {f"deep_ep.{name}" for name in EXCHANGE_CALLS[self.backend]}
        if self.gemm_library:
            form = "masked" if self.backend == "deepep_low_latency" else "contiguous"
            indexer = ["fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits"] if self.model == "v32" else []
            calls |= {f"{self.gemm_library}.{name}" for name in [f"m_grouped_fp8_gemm_nt_{form}", *indexer]}
        return calls


def on_the_first_gpu(rank):
    """NCCL shares a GPU only between ranks that seem to be on different hosts."""
    return {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": "0", "NCCL_HOSTID": f"rank-{rank}"}


class Wrappers:
    model = None

    def job(self, folder, _checkpoint):
        return Job(folder, "vllm_wrappers", [], [VARIABLES], ranks=1)


class LostRank:
    model = "qwen"

    def job(self, folder, checkpoint):
        settings = "--compilation-config", json.dumps(DECODE_GRAPHS), "--kernel-config", json.dumps(QUICK_START)
        return Job(folder, "vllm_lost_rank", [checkpoint, free_ports(), *settings], [VARIABLES], ranks=2)


# They start in this order: the references, and then the slowest first.
RUNS = {
    "v32-bundled": Generation("v32", DEEP_GEMM_EXPERTS, BUNDLED, BUNDLED_DEEP_GEMM),
    "v32-bundled-again": Generation("v32", DEEP_GEMM_EXPERTS, BUNDLED, BUNDLED_DEEP_GEMM),
    "qwen-bundled": Generation("qwen", DEEP_GEMM_EXPERTS, BUNDLED, BUNDLED_DEEP_GEMM),
    "v32-one-rank": Generation("v32", DEEP_GEMM_EXPERTS),
    "v32-low-latency": Generation("v32", LOW_LATENCY),
    "qwen-compiled": Generation("qwen", LOW_LATENCY | compiled(GRAPH_SIZES)),
    "qwen-high-throughput": Generation("qwen", HIGH_THROUGHPUT),
    "qwen-v2": Generation("qwen", V2),
    "qwen-dual-batch-low-latency": Generation("qwen", LOW_LATENCY | DUAL_BATCH),
    "qwen-one-rank": Generation("qwen", DEEP_GEMM_EXPERTS),
    "wrappers": Wrappers(),
    "qwen-no-nvcc-with-stand-in": Generation(
        "qwen", DEEP_GEMM_EXPERTS, NO_NVCC | {"DG_JIT_NVCC_COMPILER": "/bin/true"}
    ),
    "v32-v2": Generation("v32", V2 | compiled([*GRAPH_SIZES, 512])),
    "lost-rank": LostRank(),
    "qwen-only-deep-ep": Generation("qwen", HIGH_THROUGHPUT, BUNDLED, BUNDLED_DEEP_GEMM),
    "qwen-no-nvcc": Generation("qwen", {}, NO_NVCC, gemm_library=None),
    "qwen-low-latency": Generation("qwen", LOW_LATENCY),
    "qwen-dual-batch-high-throughput": Generation("qwen", HIGH_THROUGHPUT | DUAL_BATCH),
}
