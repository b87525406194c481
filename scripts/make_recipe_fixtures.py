"""Writes the files that the recipes in docs/checkpoints.md run on. Needs PyTorch."""

from collections import OrderedDict
from pathlib import Path

import torch

FOLDER = Path(__file__).parent.parent / "tests/data/recipes"


def parameter_groups() -> None:
    """One step of AdamW with weights and biases in two groups. Each gradient is a constant."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(OrderedDict(fc1=torch.nn.Linear(2, 2), fc2=torch.nn.Linear(2, 2)))
    parameters = dict(model.named_parameters())
    groups = [
        {"params": [value for name, value in parameters.items() if name.endswith(ending)]}
        for ending in ("weight", "bias")
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.5, 0.5))
    # So `exp_avg` is 1 for fc1.weight, 2 for fc1.bias, 3 for fc2.weight and 4 for fc2.bias.
    for number, parameter in enumerate(parameters.values(), 1):
        parameter.grad = torch.full_like(parameter, 2 * number)
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, FOLDER / "parameter-groups.pt")


if __name__ == "__main__":
    parameter_groups()
