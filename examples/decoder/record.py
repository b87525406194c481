"""Prints what transformers computes for a model: `record.py openai-community/gpt2 > gpt2.json`.

A second argument names a GGUF file whose weights, as the `gguf` package expands them, replace the
model's own.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

# At each step the best token leads by far more than the tests' tolerance.
PROMPTS = (
    "Once upon a time, there was a",
    "To bake a loaf of bread, you need",
    "A compiler turns source code into",
)
TOKENS = 12


@torch.no_grad()
def record(model: Any, tokenizer: Any, prompt: str) -> dict[str, object]:
    token_ids: list[int] = tokenizer.encode(prompt)
    added: list[int] = []
    steps = []
    for _ in range(TOKENS):
        steps.append(model(torch.tensor([token_ids + added])).logits[0, -1].topk(10))
        added.append(int(steps[-1].indices[0]))
    top10 = zip(steps[0].indices.tolist(), steps[0].values.tolist(), strict=True)
    return {
        "prompt": prompt,
        "token_ids": token_ids,
        "top10": [{"id": token, "logit": round(logit, 6)} for token, logit in top10],
        "greedy_ids": added,
        "greedy_text": tokenizer.decode(added),
        "greedy_min_margin": round(min(float(s.values[0] - s.values[1]) for s in steps), 6),
    }


def main() -> None:
    name = sys.argv[1]
    folder, options = name, {}
    for file in map(Path, sys.argv[2:]):
        folder, options = str(file.parent), {"gguf_file": file.name}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    reference = {
        "written_by": f"{versions}, float32, CPU",
        "cases": [record(model, tokenizer, prompt) for prompt in PROMPTS],
    }
    print(json.dumps({name: reference}, indent=1))


if __name__ == "__main__":
    main()
