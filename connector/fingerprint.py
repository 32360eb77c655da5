"""What determines a model's KV, as fields that two engines compare. No field holds a path."""

import json
import re
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from ..core.log import logger
from .weights import weights_digest

_SHAPES_KV = re.compile(
    r"model_type|rope|rotary|window|layer|head|hidden_(size|act)|norm|attn|attention|scal|softcap"
    r"|multiplier|mamba|ssm|expert|lora_rank|position_embedding_type"
)
_IRRELEVANT = re.compile(r"^_|^output_|dropout|implementation|init|loss")


def fingerprint(config: VllmConfig) -> dict[str, str]:
    model = config.model_config
    fields = {
        f"config.{key}": _text(value)
        for key, value in model.hf_text_config.to_dict().items()
        if _SHAPES_KV.search(key) and not _IRRELEVANT.search(key)
    }
    fields["dtype"] = str(model.dtype).removeprefix("torch.")
    fields["quantization"] = str(model.quantization)
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # vLLM picks one of LongRoPE's two tables by max_model_len.
        limit = rope.get("original_max_position_embeddings", 0)
        fields["max_model_len above the original"] = str(model.max_model_len > limit)
    fields |= _identity(model, config, "")
    if (speculation := config.speculative_config) and speculation.draft_model_config:
        fields |= _identity(speculation.draft_model_config, config, "draft ")
    return fields


def _identity(model: ModelConfig, config: VllmConfig, prefix: str) -> dict[str, str]:
    fields = {}
    if revision := getattr(model.hf_config, "_commit_hash", None):
        fields[f"{prefix}revision"] = revision
    load = config.load_config
    if load.load_format == "dummy":
        fields[f"{prefix}weights"] = "dummy"
    elif digest := weights_digest(model.model, model.revision, load.download_dir):
        fields[f"{prefix}weights"] = digest
    else:
        logger.warning(
            "kvrail finds no weight files for %s, so it cannot check that peers have the same",
            model.model,
        )
    return fields


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
