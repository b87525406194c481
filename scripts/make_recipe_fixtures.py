"""Writes the files that the recipes in docs/guides/ run on. Needs PyTorch and PEFT."""

import importlib
from collections import OrderedDict
from pathlib import Path

import torch
from safetensors.torch import save_file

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


def weight_norm() -> None:
    """A convolution that is normalised as wav2vec2's positional one, and the weight that it uses."""
    torch.manual_seed(0)
    conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(4, 6, 3), dim=2)
    model = torch.nn.Sequential(OrderedDict(conv=conv))
    with torch.no_grad():
        model.get_parameter("conv.parametrizations.weight.original0").uniform_(0.5, 2)
    save_file(model.state_dict(), FOLDER / "weight-norm.safetensors")
    save_file({"conv.weight": conv.weight.detach()}, FOLDER / "weight-norm.expected.safetensors")


def lora() -> None:
    """A model, an adapter for one of its two layers, and what PEFT merges them into."""
    peft = importlib.import_module("peft")
    torch.manual_seed(0)
    model = torch.nn.Sequential(OrderedDict(q=torch.nn.Linear(6, 5), o=torch.nn.Linear(5, 6)))
    save_file(model.state_dict(), FOLDER / "lora-base.safetensors")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(FOLDER / "lora")
    (FOLDER / "lora/README.md").unlink()
    save_file(adapted.merge_and_unload().state_dict(), FOLDER / "lora.expected.safetensors")


if __name__ == "__main__":
    parameter_groups()
    weight_norm()
    lora()
