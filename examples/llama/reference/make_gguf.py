"""Writes a SmolLM from the Hub as GGUF of `f16`, for `llama-quantize`: `make_gguf.py NAME FILE`."""

import json
import sys
from typing import Any

import gguf
import torch
import transformers


def add_values(writer: gguf.GGUFWriter, config: Any, tokenizer: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)

    described = json.loads(tokenizer.backend_tokenizer.to_str())
    controls = {token["id"] for token in described["added_tokens"]}
    ids = range(config.vocab_size)
    kinds = [gguf.TokenType.CONTROL if n in controls else gguf.TokenType.NORMAL for n in ids]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)


def main() -> None:
    name, file = sys.argv[1:]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    writer = gguf.GGUFWriter(file, "llama")
    add_values(writer, model.config, transformers.AutoTokenizer.from_pretrained(name))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # The two halves of each head are dealt into pairs.
            halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        stored = weight.half() if weight.dim() == 2 else weight
        writer.add_tensor(str(names.get_name(key, (".weight",))), stored.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
