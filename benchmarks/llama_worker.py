"""llama.cpp's side of `prefixes`, in a Python that needs only llama-cpp-python and gguf.

It reads one JSON request a line, and prints the seconds that each took. It is given ids and does no sampling,
so its times hold nothing but the model's work.
"""

import ctypes
import json
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np


def convert(weights: Path, config: dict, target: Path) -> None:
    """Write a Llama model's float32 weights as GGUF, with no tokenizer."""
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in np.load(weights).items():
        # RoPE pairs neighbours in llama.cpp, and the two halves of a head in transformers.
        if count := heads.get(name.split(".")[-2]):
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Context:
    def __init__(self, weights: Path, columns: int, threads: int, flash: bool) -> None:
        self._llama = llama_cpp.Llama(
            str(weights),
            n_ctx=columns,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )
        self._file = bytes(weights.with_suffix(f".{flash}.state"))
        self._tokens = (llama_cpp.llama_token * columns)()

    def run(self, kept: int, ids: list[int]) -> np.ndarray:
        """The next token's logits, for `ids` behind the first `kept` tokens that it holds."""
        self._llama.n_tokens = kept
        self._llama.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
        return np.ctypeslib.as_array(logits, (self._llama.n_vocab(),))

    def decode(self, kept: int, ids: list[int]) -> None:
        for position, token in enumerate(ids, kept):
            self.run(position, [token])

    def save(self, kept: int) -> None:
        self._keep(kept)
        if not llama_cpp.llama_state_seq_save_file(self._llama.ctx, self._file, 0, self._tokens, kept):
            raise OSError("llama.cpp couldn't save its state.")

    def restore_and_run(self, kept: int, ids: list[int]) -> np.ndarray:
        self._keep(0)
        room = len(self._tokens), ctypes.byref(ctypes.c_size_t())
        if not llama_cpp.llama_state_seq_load_file(self._llama.ctx, self._file, 0, self._tokens, *room):
            raise OSError("llama.cpp couldn't load its state.")
        return self.run(kept, ids)

    def _keep(self, kept: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._llama.ctx), 0, kept, -1)


def main(folder: Path, columns: int, threads: int) -> None:
    weights = folder / "model.gguf"
    convert(folder / "weights.npz", json.loads((folder / "config.json").read_text()), weights)
    contexts = {flash: Context(weights, columns, threads, flash) for flash in (False, True)}
    for line in sys.stdin:
        flash, action, *arguments = json.loads(line)
        start = time.perf_counter()
        logits = getattr(contexts[flash], action)(*arguments)
        seconds = time.perf_counter() - start
        if logits is not None:
            np.save(folder / "logits.npy", logits)
        print(seconds, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
