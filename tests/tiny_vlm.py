"""Tiny random vision-language models, and what plain transformers makes of their input."""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import pad

from pawl.components.chat.rendering import Renderer
from pawl.components.config.images import ImageSettings, VisionSettings
from pawl.components.config.model import ModelSettings
from pawl.components.images.decoding import decode
from pawl.components.images.inputs import ImageInputs
from pawl.components.images.messages import media_of, stored_messages
from pawl.components.images.store import ImageStore
from pawl.components.models.files import ModelFiles, open_format
from pawl.components.models.towers import drop_unused_towers
from pawl.components.rows.messages import Conversation
from tests.tiny import CHARACTERS, EOS, SPECIAL, digit_recipe
from tests.tiny_releases import IMAGE_ID, RELEASES, VOCAB_SIZE, release_inputs, save_release, tokens_of

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_MARKS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|vision_start|>", "<|vision_end|>"]
_TEXT = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS, "hidden_size": 32}
_TEXT |= {"intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_TEXT |= {"max_position_embeddings": 512, "initializer_range": 0.15}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_IDEFICS = {
    "text_config": _TEXT | {"model_type": "llama"},
    "vision_config": _SIGLIP | {"image_size": 16, "patch_size": 4, "initializer_range": 0.15},
    "scale_factor": 2,
    "pad_token_id": 0,
}
_VIT = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "initializer_range": 0.15}
_LATER_VIT = _VIT | {"hidden_size": 32, "intermediate_size": 24, "out_hidden_size": 32}
_QWEN = {"text_config": _TEXT | {"rope_parameters": _ROPE}, "video_token_id": IMAGE_ID + 1}
_QWEN |= {"vision_start_token_id": IMAGE_ID + 5, "vision_end_token_id": IMAGE_ID + 6}
FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_vl": _QWEN
    | {"vision_config": _VIT | {"in_chans": 3, "embed_dim": 32, "hidden_size": 32}, "tie_word_embeddings": True},
    "qwen2_5_vl": _QWEN | {"vision_config": _LATER_VIT | {"window_size": 16, "fullatt_block_indexes": [1]}},
    "qwen3_vl": _QWEN
    | {
        "text_config": _TEXT
        | {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}},
        "vision_config": _LATER_VIT | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    },
}
# Like SmolVLM's first template, it takes content only as parts.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def is_qwen(family):
    return family.startswith("qwen")


def tiny_vlm(family, seed=0):
    torch.manual_seed(seed)
    settings = json.loads(json.dumps(FAMILIES[family])) | {"image_token_id": IMAGE_ID, "initializer_range": 0.15}
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def vlm_tokenizer(family):
    """Return a tokenizer with one token per character."""
    own = [*(("<|image_pad|>", "<|video_pad|>") if is_qwen(family) else ("<image>", "<video>")), *_MARKS, *_TILES]
    image = "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen(family) else "<image>"
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    if family in RELEASES:
        named, image = tokens_of(family)
        own = [*named.values(), "\n" * 2, "\n" * 3, "\n" * 4]  # vLLM looks these up for Gemma 3.
        own += [f"<unused{id}>" for id in range(IMAGE_ID + len(own), VOCAB_SIZE)]
        tokens["extra_special_tokens"] = {f"{name}_token": token for name, token in named.items()}
    core = Tokenizer(models.WordLevel({token: id for id, token in enumerate(SPECIAL + CHARACTERS + own)}, "<pad>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    core.add_special_tokens(SPECIAL + own)
    template = _TEMPLATE.replace("IMAGE", image)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens)


def image_processor(family):
    if is_qwen(family):
        return transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1024})
    kind = transformers.SmolVLMImageProcessorPil if family == "smolvlm" else transformers.Idefics3ImageProcessorPil
    return kind(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})


def save_tiny_vlm(folder, family):
    vlm_tokenizer(family).save_pretrained(folder)
    if family in RELEASES:
        save_release(folder, family)
        return folder
    for part in (tiny_vlm(family), image_processor(family)):
        part.save_pretrained(folder)
    if not is_qwen(family):
        (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    return folder


def noise(seed, width=32, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def user(*parts):
    """Return a user message whose parts are each text or an image."""
    typed = ({"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts)
    return {"role": "user", "content": list(typed)}


@dataclass(frozen=True)
class Viewer:
    """A saved tiny model, with a separate image store."""

    folder: Path
    renderer: Renderer

    @classmethod
    def of(cls, folder, family):
        image_format = open_format(ModelSettings(name="", vision=VisionSettings()), save_tiny_vlm(folder, family))
        image_inputs = ImageInputs(image_format, ImageSettings(), ImageStore())
        return cls(folder, Renderer(vlm_tokenizer(family), {}, image_inputs))

    @property
    def image_inputs(self):
        return self.renderer.image_inputs

    @property
    def files(self):
        return ModelFiles(str(self.folder), self.folder, None, True, with_images=True)

    def module(self, dtype=torch.float32):
        kind = transformers.AutoModelForImageTextToText
        return kind.from_pretrained(self.folder, attn_implementation="eager", dtype=dtype)

    def held_module(self):
        """Return the stock model with only the weights that an engine holds."""
        drop_unused_towers(module := self.module(), self.folder, reads_images=True)
        return module

    def prompt(self, *messages):
        """Return the token ids and the image hashes of a conversation."""
        stored = stored_messages(list(messages), self.image_inputs, allow_paths=False)
        return tuple(self.renderer.token_ids(Conversation(stored), to_continue=True)), media_of(stored)

    def prompts(self):
        """Return three prompts with equal ids, then prompts with one image twice, two in either order, and none."""
        first, second, third, tall = noise(1), noise(2), noise(3), noise(4, 24, 40)
        parts = [("look at ", image, "what") for image in (first, second, third)]
        parts += [(first, first), (first, "and", tall, "so"), (tall, "and", first, "so"), ("look at this",)]
        return [self.prompt(user(*each)) for each in parts]


def plain_logprobs(module, store, token_ids, media):
    """Return the logprob of each token after the first, from the stock forward pass.

    That pass takes every placeholder for an image's, so a lone one is fed as a spare id with the same embedding.
    """
    family, ids = module.config.model_type, torch.as_tensor(np.asarray(token_ids), dtype=torch.int64)[None]
    images = [decode(store.read(sha256)) for sha256 in media]
    read = ids[:, :-1]
    is_placeholder = pad(read == IMAGE_ID, (1, 1))
    is_image = is_placeholder[:, 1:-1] & (is_placeholder[:, :-2] | is_placeholder[:, 2:])
    if family in RELEASES:
        inputs = release_inputs(module, images, is_image)
    else:
        inputs = dict(image_processor(family)(images=[images], return_tensors="pt")) if images else {}
        if is_qwen(family):
            inputs["mm_token_type_ids"], module.model.rope_deltas = is_image.int(), None

    def restore(_, given):  # Gemma 4 itself reads a placeholder as the spare id.
        return read if given[0].ndim and not family.startswith("gemma4") else None

    with module.get_input_embeddings().register_forward_pre_hook(restore):
        logits = module(
            input_ids=read.masked_fill((read == IMAGE_ID) & ~is_image, 0), use_cache=False, **inputs
        ).logits[0]
    return logits.float().log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]


def picture_recipe(folder, family):
    """Return a recipe mapping for a toy task: answer 1 for a dark picture and 7 for a light one."""
    rows = []
    for number in range(24):
        digit, name = "17"[number % 2], f"{number}.png"
        noise(number).point(lambda x, light=number % 2: x // 4 + 192 * light).save(folder / name)
        rows.append({"prompt": "which", "image": name, "digit": digit, "answer": digit})
    return digit_recipe(folder, save_tiny_vlm(folder / "model", family), rows, samples_per_prompt=16)
