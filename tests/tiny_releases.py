"""Tiny random copies of the multimodal releases: config keys, tensor names, special tokens and processor files."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import CHARACTERS, EOS, SPECIAL

IMAGE_ID = len(SPECIAL + CHARACTERS)
VOCAB_SIZE = IMAGE_ID + 16
_TEXT = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS, "hidden_size": 32}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512}
_TEXT |= {"intermediate_size": 48, "initializer_range": 0.1}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}

_QWEN_TEXT = _TEXT | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_QWEN_TEXT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_QWEN_TEXT |= {"linear_num_value_heads": 4, "full_attention_interval": 2, "mtp_num_hidden_layers": 1}
_QWEN_TEXT["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
_QWEN_TEXT["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 4, "hidden_size": 32, "intermediate_size": 24}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
_QWEN = {"vision_config": _QWEN_TOWER, "image_token_id": IMAGE_ID, "video_token_id": IMAGE_ID + 1}
_QWEN |= {"vision_start_token_id": IMAGE_ID + 2, "vision_end_token_id": IMAGE_ID + 3}

# Gemma 4's window is shorter than an image, so it limits how far back an image's tokens see each other.
_GEMMA_TEXT = _TEXT | {"num_hidden_layers": 2, "sliding_window": 5}
_GEMMA_TEXT |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4_TEXT = _GEMMA_TEXT | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
_GEMMA4_SMALL = _GEMMA4_TEXT | {"num_hidden_layers": 4, "layer_types": _GEMMA_TEXT["layer_types"] * 2}
_GEMMA4_SMALL |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE}
_GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_LARGE = _GEMMA4_TEXT | {"use_bidirectional_attention": "vision"}
_GEMMA4_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}
_GEMMA4_TOWER |= {"position_embedding_size": 64, "default_output_length": 70}
_GEMMA4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
_GEMMA4_AUDIO |= {"subsampling_conv_channels": [128, 4]}
_GEMMA4_IDS = ("image_token_id", "video_token_id", "boi_token_id", "eoi_token_id", "audio_token_id", "boa_token_id")
_GEMMA4 = {name: IMAGE_ID + place for place, name in enumerate((*_GEMMA4_IDS, "eoa_token_index"))}
_RAW_PATCHES = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}

_NEMOTRON_TEXT = _TEXT | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E", "n_groups": 2, "chunk_size": 8}
_NEMOTRON_TEXT |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_routed_experts": 4}
_NEMOTRON_TEXT |= {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}
_RADIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4, "max_img_size": 64}
_RADIO |= {"video_temporal_patch_size": 2, "min_num_patches": 4, "max_num_patches": 256}
_RADIO["args"] = {"model": "vit_small_patch16_224", "min_num_patches": 4, "max_num_patches": 256}
_COLOURS = {"norm_mean": [0.5, 0.4, 0.3], "norm_std": [0.2, 0.3, 0.4]}
_PARAKEET = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
_PARAKEET |= {"num_mel_bins": 16, "sampling_rate": 16000, "subsampling_factor": 8}
_PARAKEET |= {"subsampling_conv_kernel_size": 3, "subsampling_conv_stride": 2}
_PARAKEET |= {"subsampling_conv_channels": 4, "projection_hidden_size": 16, "projection_bias": False}

RELEASES = {
    "qwen3_5": _QWEN | {"text_config": _QWEN_TEXT | {"tie_word_embeddings": True}, "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN | {"text_config": _QWEN_TEXT | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}},
    "gemma4": _GEMMA4
    | {
        "text_config": _GEMMA4_SMALL,
        "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
        "audio_config": _GEMMA4_AUDIO,
    },
    "gemma4-large": _GEMMA4
    | {
        "text_config": _GEMMA4_LARGE | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0},
        "vision_config": _GEMMA4_TOWER | {"standardize": True},
    },
    "gemma4_unified": _GEMMA4
    | {
        "text_config": _GEMMA4_LARGE,
        "vision_config": _RAW_PATCHES | {"mm_posemb_size": 70, "num_soft_tokens": 70},
        "audio_config": {"audio_embed_dim": 16},
    },
    "gemma3": {
        "text_config": _GEMMA_TEXT | {"query_pre_attn_scalar": 16, "sliding_window": 12},
        "vision_config": _TOWER | {"image_size": 24, "vision_use_head": False},
        "mm_tokens_per_image": 9,
        "image_token_index": IMAGE_ID,
        "boi_token_index": IMAGE_ID + 1,
        "eoi_token_index": IMAGE_ID + 2,
    },
    "nemotron_h_omni": _COLOURS
    | {"model_type": "nemotron_h_omni", "architectures": ["NemotronH_Omni_Reasoning_V3"], "template": "n5h_5p5_nanov2"}
    | {"force_image_size": 32, "patch_size": 4, "ps_version": "v2", "image_tag_type": "internvl", "use_thumbnail": True}
    | {
        "llm_config": _NEMOTRON_TEXT | {"architectures": ["NemotronHForCausalLM"], "torch_dtype": "float32"},
        "vision_config": _RADIO,
        "sound_config": _PARAKEET,
        "downsample_ratio": 0.5,
        "vit_hidden_size": 16,
        "projector_hidden_size": 24,
        "img_context_token_id": IMAGE_ID,
        "sound_context_token_id": IMAGE_ID + 4,
    },
}

_QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_bos": "<|vision_start|>", "vision_eos": "<|vision_end|>"}
_GEMMA4_TOKENS = {"image": "<|image|>", "video": "<|video|>", "boi": "<|image>", "eoi": "<image|>"}
_GEMMA4_TOKENS |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
_NEMOTRON_TOKENS = {"image": "<image>", "video": "<video>", "image_start": "<img>", "image_end": "</img>"}
# The special tokens from `IMAGE_ID` on, by the tokenizer's names for them, and what the template writes for an image.
_TOKENS = {
    "qwen3_5": (_QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma4": (_GEMMA4_TOKENS, "<|image|>"),
    "gemma3": ({"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}, "<start_of_image>"),
    "nemotron": (_NEMOTRON_TOKENS | {"audio": "<so_embedding>"}, "<image>"),
}
# Gemma 4's smallest budget is 70 tokens, so its images keep their size here.
_GEMMA4_PATCHES = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70, "do_resize": False}
_QWEN_PATCHES = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1024}}
_NEMOTRON_PATCHES = {"patch_size": 4, "min_num_patches": 4, "max_num_patches": 256, "downsample_ratio": 0.5}
_NEMOTRON_PATCHES |= _COLOURS


def tokens_of(release):
    return next(tokens for start, tokens in _TOKENS.items() if release.startswith(start))


def tiny_release(release):
    """Return a random model in which no tensor has a special value, as the zeros and ones of a new one would be."""
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[release.partition("-")[0]].from_dict(json.loads(json.dumps(RELEASES[release])))
    module = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, tensor in module.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            tensor.fill_(1.5 if name.endswith("max") else -1.5)
        elif tensor.is_floating_point() and "layer_scale1" not in name and "layer_scale2" not in name:
            tensor.add_(0.05 * torch.randn_like(tensor))
    return module


def save_release(folder, release):
    """Save the weights with the tensors that only the real release has, and without those that it lacks."""
    tiny_release(release).save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    stored = {name: x for name, x in stored.items() if not name.endswith(("lambda1", "summary_idxs"))}
    if release.startswith("qwen"):
        stored["mtp.fc.weight"] = torch.randn(32, 64)
    if release == "gemma4":
        stored["model.language_model.layers.2.self_attn.k_proj.weight"] = torch.randn(32, 32)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    if "llm_config" in RELEASES[release]:  # transformers would rename these keys.
        (folder / "config.json").write_text(json.dumps(RELEASES[release]))
    for name, settings in _processor_files(release).items():
        (folder / f"{name}_config.json").write_text(json.dumps(settings))


def _processor_files(release):
    def settings(name, processor, values):
        return values | {"image_processor_type": f"{name}ImageProcessor", "processor_class": f"{processor}Processor"}

    if release.startswith("qwen"):
        video = {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 4}
        return {"preprocessor": settings("Qwen2VL", "Qwen3VL", _QWEN_PATCHES), "video_preprocessor": video}
    if release == "gemma3":
        whole = {"processor_class": "Gemma3Processor", "image_seq_length": 9}
        return {"preprocessor": settings("Gemma3", "Gemma3", {"size": {"height": 24, "width": 24}}), "processor": whole}
    if release == "nemotron_h_omni":
        return {"preprocessor": settings(*["NemotronH_Omni_Reasoning_V3"] * 2, _NEMOTRON_PATCHES)}
    name = "Gemma4Unified" if release == "gemma4_unified" else "Gemma4"
    whole = {
        "processor_class": f"{name}Processor",
        "image_processor": _GEMMA4_PATCHES | {"image_processor_type": f"{name}ImageProcessor"},
        "video_processor": {"video_processor_type": f"{name}VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": f"{name}AudioFeatureExtractor"},
    }
    return {"processor": whole}


def release_inputs(module, images, is_image):
    """Return the stock forward pass's arguments besides the ids. `is_image` is [1, tokens]."""
    model_type, kinds = module.config.model_type, is_image.long()
    if not images:
        return {}
    if model_type.startswith("qwen"):
        processor, module.model.rope_deltas = transformers.Qwen2VLImageProcessorPil(**_QWEN_PATCHES), None
        return {**processor(images, return_tensors="pt"), "mm_token_type_ids": kinds}
    if model_type == "gemma3":
        processor = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
        return {"pixel_values": processor(images, return_tensors="pt")["pixel_values"], "token_type_ids": kinds}
    if model_type == "gemma4":
        found = transformers.Gemma4ImageProcessorPil(**_GEMMA4_PATCHES)(images, return_tensors="pt")
        return {name: found[name] for name in ("pixel_values", "image_position_ids")} | {"mm_token_type_ids": kinds}
    # The processors of the other two need torchvision. No image of the tests is one that they would resize.
    pixels = [torch.from_numpy(np.array(image)) / 255 for image in images]
    if model_type == "gemma4_unified":
        return _raw_patches(pixels) | {"attention_mask": _masks_of_generation(module, kinds)}
    mean, std = (torch.tensor(_NEMOTRON_PATCHES[name]) for name in ("norm_mean", "norm_std"))
    patches = [((x - mean) / std).unfold(0, 4, 4).unfold(1, 4, 4) for x in pixels]
    grids = torch.tensor([x.shape[:2] for x in patches])
    return {"pixel_values": torch.cat([x.reshape(-1, 48) for x in patches]), "image_grid_hw": grids}


def _raw_patches(pixels):
    values, positions = torch.zeros(len(pixels), 70, 192), torch.full((len(pixels), 70, 2), -1)
    for number, image in enumerate(pixels):
        for place, (y, x) in enumerate(np.ndindex(image.shape[0] // 8, image.shape[1] // 8)):
            values[number, place] = image[8 * y : 8 * y + 8, 8 * x : 8 * x + 8].flatten()
            positions[number, place] = torch.tensor([x, y])
    return {"pixel_values": values, "image_position_ids": positions}


def _masks_of_generation(module, kinds):
    """Return the masks of vLLM, SGLang and `generate` with a static cache. `forward` would open the full layers too."""
    embeddings = torch.empty(*kinds.shape, 0, dtype=module.dtype)
    return module.create_masks_for_generate(module.config, embeddings, None, None, None, mm_token_type_ids=kinds)
