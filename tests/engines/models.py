"""Checkpoints of two random layers. Their weights have unit gain, so that attention decides what they say."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

WINDOW = 48
SHAPE = {"vocab_size": 512, "hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {
    **SHAPE,
    "intermediate_size": 512,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
GEMMA = {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64}
GEMMA |= {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
MLA = {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 2, "head_dim": 64}
MLA |= {"q_lora_rank": None, "num_nextn_predict_layers": 0, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
BERT = {"intermediate_size": 512, "max_position_embeddings": 2048, "position_embedding_type": "absolute"}

SINKS = {
    "architectures": ["MiMoV2FlashForCausalLM"],
    "add_swa_attention_sink_bias": True,
    "hybrid_layer_pattern": [1, 0],
    "sliding_window_size": WINDOW,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 128,
    "swa_v_head_dim": 128,
    "v_head_dim": 128,
    "moe_layer_freq": [0, 0],
    "n_routed_experts": 1,
    "layernorm_epsilon": 1e-5,
}
"""Makes a Llama a MiMo, whose windowed layers have sinks and a cache of their own."""

MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "gemma": ("Gemma2ForCausalLM", DECODER | GEMMA),
    "mimo": ("LlamaForCausalLM", DECODER),
    "bloom": ("BloomForCausalLM", SHAPE),
    "bert": ("BertModel", SHAPE | BERT),
    "deepseek": ("DeepseekV3ForCausalLM", DECODER | MLA),
}


def config_of(name):
    class_name, settings = MODELS[name]
    return getattr(transformers, class_name).config_class(architectures=[class_name], dtype="bfloat16", **settings)


def save(name, folder):
    torch.manual_seed(0)
    model = getattr(transformers, MODELS[name][0])(config_of(name))
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(std=weight.shape[1] ** -0.5)
    model.bfloat16().save_pretrained(folder)
    if name == "mimo":
        _add_sinks(folder)
    if name == "bert":  # vLLM embeds nothing without one
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, SHAPE["vocab_size"]))]
        transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder


def _add_sinks(folder):
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | SINKS))
    sinks = {"model.layers.0.self_attn.attention_sink_bias": torch.tensor([2.0, 3, 4, 5]).bfloat16()}
    save_file({name: x.clone() for name, x in load_file(weights).items()} | sinks, weights, {"format": "pt"})
