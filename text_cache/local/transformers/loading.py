"""Loading a model by name, and knowing which files its weights came from."""

import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from cache_core.digests import file_state
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.linear import speed_up_linear_layers

_HUB_OPTIONS = {"revision", "token", "cache_dir", "subfolder", "local_files_only"}
# With any other option, the files alone might not decide the weights.
_PLAIN_OPTIONS = {*_HUB_OPTIONS, "dtype", "device_map", "attn_implementation"}


def check_decoder_only(config: Any, title: str) -> None:
    if config.is_encoder_decoder:
        raise ValueError(
            f"{title} is an encoder-decoder model. Its encoder reads the prompt in both directions, so no "
            "prefix can be reused. Use a causal language model."
        )


def load(name: str | os.PathLike[str], options: dict[str, Any]) -> tuple[upstream.Model, Any, str | None]:
    """Load the model, any tokenizer, and the state of its files if they alone decide its weights."""
    name = os.fspath(name)
    hub = {option: value for option, value in options.items() if option in _HUB_OPTIONS}
    code = {"trust_remote_code": options.get("trust_remote_code", False)}
    try:
        if not Path(name, "adapter_config.json").is_file():
            check_decoder_only(AutoConfig.from_pretrained(name, **hub, **code), name)
        model = AutoModelForCausalLM.from_pretrained(name, **(code | options))
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"Can't load the model {name!r}. Give a Hugging Face name, such as openai-community/gpt2, or a "
            f"folder. {str(error).strip().splitlines()[0]}"
        ) from error
    speed_up_linear_layers(model)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **hub, **code)
    except (OSError, ValueError):  # Ids are all that the cache needs.
        tokenizer = None
    if options.keys() - _PLAIN_OPTIONS or hasattr(model, "peft_config"):
        return model, tokenizer, None
    folder = Path(str(cached_file(name, "config.json", **(hub | {"local_files_only": True})))).parent
    files = sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".bin"))
    return model, tokenizer, file_state(files) if files else None
