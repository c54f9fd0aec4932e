"""Two-layer checkpoints with random block-FP8 weights, in the shapes of Qwen3-MoE and DeepSeek-V3.2."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from support.reference import E2M1, E4M3, dequantise

LAYERS, HEAD_SIZE = 2, 128


def as_mxfp4(weights):
    """The nearest MXFP4: its codes and its scales, in bytes as a checkpoint has them, and its values in FP32."""
    groups, levels = weights.float().unflatten(-1, (-1, 32)), E2M1.to(weights.device)
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = torch.bucketize(groups.abs() / exponents.exp2(), (levels[:7] + levels[1:8]) / 2) + 8 * (groups < 0)
    values, codes = (levels[codes] * exponents.exp2()).flatten(-2), codes.flatten(-2).byte()
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents.squeeze(-1) + 127).byte(), values


@dataclass
class Checkpoint:
    """A weight's gain is the size of its output, for an input of size 1."""

    hidden: int = 2048
    intermediate: int = 768
    experts: int = 16
    vocabulary: int = 4096
    embedding_size: float = 1
    logits_gain: float = 2
    router_gain: float = 1
    experts_gain: float = 2
    attention_gain: float = 1
    experts_fit_mxfp4: bool = False  # the routed ones, which then have the same values in MXFP4, FP8 and BF16

    def save(self, folder, quantised=True, mxfp4=False):
        """The weights are the same in every call. Without `quantised` they are stored in BF16.

        With `mxfp4` the routed experts are stored in that, and the rest in FP8.
        """
        assert not mxfp4 or (quantised and self.experts_fit_mxfp4)
        self.tensors, self.quantised, self.mxfp4 = {}, quantised, mxfp4
        self.generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
        self.add_bf16("model.embed_tokens", self.vocabulary, self.embedding_size * self.hidden**0.5)
        self.add_bf16("lm_head", self.vocabulary, self.logits_gain)
        self.add_norm("model.norm", self.hidden)
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            self.add_layer(layer)
        config = self.config()
        if quantised:
            config["quantization_config"] = {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": ["lm_head", *(f"model.layers.{index}.mlp.gate" for index in range(LAYERS))],
            }
        if mxfp4:
            config["quantization_config"]["store_dtype"] = "mxfp4"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(self.tensors, folder / "model.safetensors", {"format": "pt"})
        self.tensors.clear()
        return folder

    def config(self):
        return {
            "hidden_size": self.hidden,
            "vocab_size": self.vocabulary,
            "num_hidden_layers": LAYERS,
            "moe_intermediate_size": self.intermediate,
            "intermediate_size": self.hidden,
            "hidden_act": "silu",
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 8192,
            "torch_dtype": "bfloat16",
            "tie_word_embeddings": False,
            "bos_token_id": 0,
            "eos_token_id": 1,
            "rope_theta": 10000.0,
        }

    def add_layer(self, layer):
        self.add_norm(f"{layer}.input_layernorm", self.hidden)
        self.add_norm(f"{layer}.post_attention_layernorm", self.hidden)
        self.add_bf16(f"{layer}.mlp.gate", self.experts, self.router_gain)
        for expert in range(self.experts):
            self.add_expert(f"{layer}.mlp.experts.{expert}")

    def add_expert(self, name):
        self.add_fp8(f"{name}.gate_proj", self.intermediate, self.hidden)
        self.add_fp8(f"{name}.up_proj", self.intermediate, self.hidden)
        self.add_fp8(f"{name}.down_proj", self.hidden, self.intermediate, self.experts_gain)

    def draw(self, distribution, *shape):
        return distribution(shape, generator=self.generator, device=self.generator.device)

    def add_norm(self, name, size):
        self.tensors[f"{name}.weight"] = torch.ones(size, dtype=torch.bfloat16)

    def add_bf16(self, name, rows, gain):
        weight = self.draw(torch.randn, rows, self.hidden) * gain * self.hidden**-0.5
        self.tensors[f"{name}.weight"] = weight.bfloat16().cpu()

    def add_fp8(self, name, rows, columns, gain=1):
        """Blocks differ in size. Scales are powers of two, so that an engine that rounds them changes no weight."""
        down, across = -(-rows // 128), columns // 128
        sizes = (0.5 + self.draw(torch.rand, down, 1, across, 1)) * gain * columns**-0.5
        blocks = self.draw(torch.randn, down, 128, across, 128) * sizes
        if self.experts_fit_mxfp4 and ".experts." in name:
            codes, exponents, rounded = as_mxfp4(blocks.view(-1, columns))
            blocks = rounded.view_as(blocks)
            if self.mxfp4:
                self.tensors |= {f"{name}.weight": codes[:rows].cpu(), f"{name}.weight_scale": exponents[:rows].cpu()}
                return
        scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        values, scales = (blocks / scales).to(E4M3).view(-1, columns)[:rows].clone(), scales.view(down, across)
        if self.quantised:
            self.tensors |= {f"{name}.weight": values.cpu(), f"{name}.weight_scale_inv": scales.cpu()}
        else:
            self.tensors[f"{name}.weight"] = dequantise((values, scales), 128).bfloat16().cpu()


class Qwen3(Checkpoint):
    def config(self):
        return super().config() | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_attention_heads": self.hidden // HEAD_SIZE,
            "num_key_value_heads": self.hidden // HEAD_SIZE // 4,
            "head_dim": HEAD_SIZE,
            "num_experts": self.experts,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }

    def add_layer(self, layer):
        super().add_layer(layer)
        attention = f"{layer}.self_attn"
        self.add_fp8(f"{attention}.q_proj", self.hidden, self.hidden)
        self.add_fp8(f"{attention}.k_proj", self.hidden // 4, self.hidden)
        self.add_fp8(f"{attention}.v_proj", self.hidden // 4, self.hidden)
        self.add_fp8(f"{attention}.o_proj", self.hidden, self.hidden, self.attention_gain)
        self.add_norm(f"{attention}.q_norm", HEAD_SIZE)
        self.add_norm(f"{attention}.k_norm", HEAD_SIZE)


class DeepseekV32(Checkpoint):
    """Its attention has the sizes that the engines' kernels are built for."""

    HEADS, QUERY_RANK, KEY_RANK, ROTARY_SIZE = 64, 1536, 512, 64
    SELECTED_KEYS = 2048  # the indexer's scores matter only to the tokens after so many

    def config(self):
        return super().config() | {
            "architectures": ["DeepseekV32ForCausalLM"],
            "model_type": "deepseek_v32",
            "num_attention_heads": self.HEADS,
            "num_key_value_heads": self.HEADS,
            "q_lora_rank": self.QUERY_RANK,
            "kv_lora_rank": self.KEY_RANK,
            "qk_nope_head_dim": HEAD_SIZE,
            "qk_rope_head_dim": self.ROTARY_SIZE,
            "v_head_dim": HEAD_SIZE,
            "index_head_dim": HEAD_SIZE,
            "index_n_heads": self.HEADS,
            "index_topk": self.SELECTED_KEYS,
            "n_routed_experts": self.experts,
            "n_shared_experts": 1,
            "n_group": 2,
            "topk_group": 2,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "routed_scaling_factor": 1.0,
            "first_k_dense_replace": 0,
            "moe_layer_freq": 1,
            "num_nextn_predict_layers": 0,
        }

    def add_layer(self, layer):
        super().add_layer(layer)
        self.add_expert(f"{layer}.mlp.shared_experts")
        self.tensors[f"{layer}.mlp.gate.e_score_correction_bias"] = torch.zeros(self.experts)

        attention = f"{layer}.self_attn"
        self.add_fp8(f"{attention}.q_a_proj", self.QUERY_RANK, self.hidden)
        self.add_fp8(f"{attention}.q_b_proj", self.HEADS * (HEAD_SIZE + self.ROTARY_SIZE), self.QUERY_RANK, 2)
        self.add_fp8(f"{attention}.kv_a_proj_with_mqa", self.KEY_RANK + self.ROTARY_SIZE, self.hidden)
        self.add_fp8(f"{attention}.kv_b_proj", self.HEADS * 2 * HEAD_SIZE, self.KEY_RANK)
        self.add_fp8(f"{attention}.o_proj", self.hidden, self.HEADS * HEAD_SIZE, self.attention_gain)
        self.add_norm(f"{attention}.q_a_layernorm", self.QUERY_RANK)
        self.add_norm(f"{attention}.kv_a_layernorm", self.KEY_RANK)

        indexer = f"{attention}.indexer"
        self.add_fp8(f"{indexer}.wq_b", self.HEADS * HEAD_SIZE, self.QUERY_RANK)
        self.add_fp8(f"{indexer}.wk", HEAD_SIZE, self.hidden)
        self.add_bf16(f"{indexer}.weights_proj", self.HEADS, 1)
        self.add_norm(f"{indexer}.k_norm", HEAD_SIZE)
        self.tensors[f"{indexer}.k_norm.bias"] = torch.zeros(HEAD_SIZE, dtype=torch.bfloat16)
