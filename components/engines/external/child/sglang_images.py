"""A replacement for SGLang's image processor, which builds its inputs from the features that Pawl sends."""

from typing import Any

import torch
from sglang.srt.managers import tokenizer_manager
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput

from .buckets import read_features


def replace_processor(requests: dict[str, dict[str, Any]]) -> None:
    """Patch SGLang before it starts. The caller keeps the unsent requests that have images in `requests`, by id."""

    def create(self: Any, request: Any, text: Any, token_ids: Any, embeddings: Any, _: Any, *rest: Any) -> Any:
        sent = requests.pop(request.rid, None)
        return original(self, request, text, token_ids, embeddings, sent and _inputs(sent, self.model_config), *rest)

    manager = tokenizer_manager.TokenizerManager
    original, manager._create_tokenized_object = manager._create_tokenized_object, create
    for name in ("import_processors", "register_token_space_models", "get_processor_wrapper", "get_mm_processor"):
        setattr(tokenizer_manager, name, lambda *_, **__: None)


def _inputs(request: dict[str, Any], model: Any) -> Any:
    token_ids, items = request["prompt_ids"], []
    for image in request["images"]:
        features = read_features(image).flatten(0, 1).to(model.dtype)
        offsets = [(start, start + image["length"] - 1) for start in image["starts"]]
        items.append(MultimodalDataItem(modality=Modality.IMAGE, offsets=offsets, precomputed_embeddings=features))
        items[-1].set_identity(bytes.fromhex(image["sha256"]))
    placeholder = token_ids[request["images"][0]["starts"][0]]
    inputs = MultimodalProcessorOutput(mm_items=items, input_ids=token_ids, im_token_id=placeholder)
    if "positions" in request:
        inputs.mrope_positions = torch.tensor(request["positions"])
        inputs.mrope_position_delta = (inputs.mrope_positions.max() + 1 - len(token_ids)).view(1, 1)
    return inputs
