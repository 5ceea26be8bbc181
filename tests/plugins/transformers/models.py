"""Real architectures of Transformers at a tiny size, and batches for them."""

import torch
import transformers as hf

VOCABULARY = 32
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {**_DECODER, "num_experts_per_tok": 1}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TWO_PARTS = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
} | {"vocab_size": VOCABULARY, "d_model": 16, "decoder_start_token_id": 1, **_TOKENS}


def tokens():
    return torch.randint(3, VOCABULARY, (4, 6))


def text():
    return {"input_ids": (ids := tokens()), "labels": ids}


def pairs():
    return {"input_ids": tokens(), "labels": tokens()}


def sentences():
    return {"input_ids": tokens(), "labels": torch.randint(2, (4,))}


def images():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(2, (4,))}


def speech():
    return {"input_features": torch.randn(4, 4, 8), "labels": tokens()}


def sound():
    return {"input_values": torch.randn(4, 100), "labels": torch.randint(2, (4,))}


# By name: the class, the arguments of its config, and the kind of batch.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", _DECODER, text),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, **_SIZES}, text),
    "gemma2": ("Gemma2ForCausalLM", _DECODER, text),
    "mixtral": ("MixtralForCausalLM", {**_EXPERTS, "num_local_experts": 2}, text),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        {**_EXPERTS, "num_experts": 2, "moe_intermediate_size": 8},
        text,
    ),
    "bert": ("BertForSequenceClassification", _SIZES, sentences),
    "t5": (
        "T5ForConditionalGeneration",
        {**_SIZES, "d_ff": 16, "d_kv": 8, "num_layers": 1, "decoder_start_token_id": 0},
        pairs,
    ),
    "bart": ("BartForConditionalGeneration", _TWO_PARTS, pairs),
    "vit": ("ViTForImageClassification", {**_SIZES, "image_size": 16, "patch_size": 8}, images),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
        images,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**_TWO_PARTS, "num_mel_bins": 4, "max_source_positions": 4},
        speech,
    ),
    "wav2vec2": (
        "Wav2Vec2ForSequenceClassification",
        {**_SIZES, "conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "mask_time_prob": 0.0},
        sound,
    ),
}


def build(name="llama", seed=0, **changes):
    class_name, options, _ = ARCHITECTURES[name]
    kind = getattr(hf, class_name)
    torch.manual_seed(seed)
    return kind(kind.config_class(**options | changes))


def pretrained(name="llama", **changes):
    """The model as it loads from the folder "base", which an adapter then refers to."""
    model = build(name, **changes)
    model.save_pretrained("base")
    return type(model).from_pretrained("base")


def in_four_bits(nested=False):
    """A Llama as QLoRA loads it. bitsandbytes' fast path on a CPU needs a width of 64."""
    build(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained("base")
    config = hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    options = {"quantization_config": config, "device_map": {"": "cpu"}}
    return hf.LlamaForCausalLM.from_pretrained("base", **options)


def batches(name="llama", count=2, seed=0):
    torch.manual_seed(seed)
    return [ARCHITECTURES[name][2]() for _ in range(count)]


@torch.no_grad()
def loss_of(model, batch):
    return model.eval()(**batch).loss.item()
