"""A tiny model of any of transformers' architectures, with its other settings left alone, and a batch for it."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto as tasks

import fmha_runtime.transformers

fmha_runtime.transformers.register()

VOCABULARY, TOKENS, PADDING, MOST_PARAMETERS = 120, 12, 4, 20_000_000
SIZES = {
    64: "hidden_size d_model embedding_size embed_dim word_embed_proj_dim pooler_hidden_size projection_dim "
    "intermediate_size ffn_dim d_ff ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dense_intermediate_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp",
    32: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank image_size max_source_positions",
    16: "qk_rope_head_dim qk_nope_head_dim index_head_dim",
    8: "patch_size",
    6: "sliding_window attention_chunk_size local_attention",
    2: "num_hidden_layers encoder_layers decoder_layers num_decoder_layers num_attention_heads num_key_value_heads "
    "encoder_attention_heads decoder_attention_heads index_n_heads "
    "num_experts num_local_experts n_routed_experts num_experts_per_tok moe_topk",  # so rounding flips no choice
    1: "n_group topk_group",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0},
    "hunyuan_v1_dense": {"head_dim": 32},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "qwen3_next": HYBRID,
    "qwen3_5_text": HYBRID,
}
"""Without these the model does not run, or its two layers have no attention."""


def _tiny_settings(config):
    """In the form that its constructor takes."""
    names = {name: size for size, names in SIZES.items() for name in names.split()}
    names = {config.attribute_map.get(name, name): size for name, size in names.items()}
    fields = inspect.signature(type(config)).parameters
    settings = {name: size for name, size in names.items() if name in fields and type(vars(config).get(name)) is int}
    if "conv_dim" in fields:
        settings["conv_dim"] = [16] * len(config.conv_dim)
    for name, token in vars(config).items():
        if name.endswith(("_token_id", "_token_index")) and type(token) is int and token >= VOCABULARY:
            settings[name] = 3 + len(settings)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = {"model_type": part.model_type, **_tiny_settings(part)}
    return settings


def tiny_config(name, **changes):
    settings = _tiny_settings(transformers.AutoConfig.for_model(name)) | CHANGES.get(name, {}) | changes
    return transformers.AutoConfig.for_model(name, **settings)


def is_decoder(name):
    """Encoders have a causal form too, which their default configurations do not choose."""
    others = {*tasks.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *tasks.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "whisper"}
    return name in tasks.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and name not in others


def models(name, device, **changes):
    """Ours in bfloat16, and sdpa in float32 and in bfloat16; or eager, for a model that has no sdpa.

    Weights have unit gain, so that attention decides the results.
    """
    auto = transformers.AutoModelForCausalLM if is_decoder(name) else transformers.AutoModel
    config, built = tiny_config(name, **changes), []
    with torch.device("meta"):
        assert auto.from_config(copy.deepcopy(config)).num_parameters() < MOST_PARAMETERS
    own = "eager" if name == "umt5" else None  # in transformers 5.17, its decoder is not causal under sdpa
    for implementation, dtype in (("fmha_aot", torch.bfloat16), (own, torch.float32), (own, torch.bfloat16)):
        torch.manual_seed(0)
        options = {"attn_implementation": implementation, "experts_implementation": "eager", "dtype": dtype}
        model = auto.from_config(copy.deepcopy(config), **options)
        if built:
            model.load_state_dict(built[0].state_dict())
        else:
            _set_gains(model)
        built.append(model.to(device).eval())
    return built


def _set_gains(model):
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Linear, transformers.Conv1D)):
            layer.weight.data.normal_(std=layer.weight.shape[1] ** -0.5)
        elif type(layer).__name__.startswith("Gemma4") and hasattr(layer, "q_norm"):  # it does not scale its scores
            layer.q_norm.weight.data.fill_(layer.head_dim**-0.5)


def batch(model):
    """Two rows. The second ends in padding."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    generator, inputs = torch.Generator().manual_seed(0), {}
    if model.main_input_name == "input_ids" or "input_ids" in takes:
        inputs["input_ids"] = torch.randint(60, VOCABULARY, (2, TOKENS), generator=generator)
        inputs["attention_mask"] = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - PADDING]])).long()
    if model.main_input_name == "pixel_values" or "return_loss" in takes:
        vision = getattr(config, "vision_config", config)
        sides = (vision.image_size,) * 2 if isinstance(vision.image_size, int) else vision.image_size
        inputs["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *sides, generator=generator)
    if model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(2, 4000, generator=generator)
    if model.main_input_name == "input_features":
        frames = 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(2, config.num_mel_bins, frames, generator=generator)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(60, VOCABULARY, (2, 7), generator=generator)
    return {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}


def result(model, **changes):
    """Its main output, less the positions of padding."""
    inputs = batch(model) | changes
    torch.manual_seed(0)  # some models mask their inputs at random
    out = model(**inputs)[0]
    return out[:, : TOKENS - PADDING] if "attention_mask" in inputs and out.shape[:2] == (2, TOKENS) else out


def gradients(model):
    """Of all the parameters that get one, in a row."""
    model.zero_grad()
    out = result(model)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out))
    return torch.cat([x.grad.float().flatten() for x in model.parameters() if x.grad is not None])


def generated(model):
    """The logits of three steps after a prompt that is padded on the left."""
    inputs = batch(model)
    output = model.generate(
        inputs["input_ids"],
        attention_mask=inputs["attention_mask"].flip(1),
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, so_far: [70 + len(so_far)],
        output_logits=True,
        return_dict_in_generate=True,
        eos_token_id=None,
        forced_eos_token_id=None,
    )
    return torch.stack(output.logits)


def assert_agree(ours, exact, plain):
    """In the mean square, ours is at most twice as far from float32 as the model's own attention is."""
    assert ours.shape == exact.shape and exact.any()
    error, yardstick = ((x.double() - exact.double()).norm() / exact.double().norm() for x in (ours, plain))
    assert error <= 2 * yardstick + 2**-8, f"error {error:.3g}, against {yardstick:.3g}"
    assert yardstick < 0.2, "the model is too chaotic to judge"
