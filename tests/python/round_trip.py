"""A run that goes from PyTorch to Rust and back ends where one that stays in PyTorch does.

The argument is the program that round_trip.rs builds.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

WORDS, WIDTH, BATCH = 11, 8, 16


class Lm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.fixed = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, words: torch.Tensor) -> Any:
        return self.head(self.mix(self.fixed(self.embed(words)).tanh()))


def new_run(seed: int) -> tuple[Lm, torch.optim.AdamW]:
    torch.manual_seed(seed)
    model = Lm()
    groups: list[dict[str, Any]] = [
        {"params": [model.embed.weight, model.mix.weight], "weight_decay": 0.2},
        {"params": [model.mix.bias], "weight_decay": 0.0},
    ]
    return model, torch.optim.AdamW(groups, lr=0.01 * (1 + seed), betas=(0.8, 0.95))


def train(model: Lm, optimizer: torch.optim.AdamW, steps: range) -> None:
    for step in steps:
        words = (step * 7 + torch.arange(BATCH) * 3) % WORDS
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(words), (words * 5 + 1) % WORDS))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def assert_same(a: Any, b: Any) -> None:
    assert type(a) is type(b), (a, b)
    if isinstance(a, dict):
        assert a.keys() == b.keys(), (a, b)
        assert getattr(a, "_metadata", None) == getattr(b, "_metadata", None)
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b, (a, b)


def main() -> None:
    model, optimizer = new_run(0)
    train(model, optimizer, range(5))
    one = torch.ones(1)
    odd: Any = {
        "a": {"b": one},
        "a.c": one * 2,
        7: [one * 3, None, (one * 4, "x")],
        (1, 2): one * 5,
    }
    odd["config"] = {"blob": b"a\xff", "none": b"", "by_float": {0.5: 1}, "by_flag": {True: 2}}
    first = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "odd": odd}
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("first.pt", "rust.pt", "copy.pt")]
        torch.save(first, paths[0])
        subprocess.run([sys.argv[1], *paths], check=True)
        from_rust, copy = (torch.load(path, weights_only=True) for path in paths[1:])
    assert_same(first, copy)

    travelled, its_optimizer = new_run(1)
    travelled.load_state_dict(from_rust["model"])
    its_optimizer.load_state_dict(from_rust["optimizer"])
    train(travelled, its_optimizer, range(10, 15))
    train(model, optimizer, range(5, 15))
    pairs = zip(model.parameters(), travelled.parameters(), strict=True)
    apart = max((a - b).abs().max().item() for a, b in pairs)
    print(f"the two runs end {apart:.1e} apart")
    assert apart < 1e-5


if __name__ == "__main__":
    main()
