"""PyTorch reads what several ranks saved, and finds what one process saved alone."""

import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import hf_storage, state_dict_loader


def main() -> None:
    many, one = sys.argv[1:]
    (file,) = Path(one).glob("*.safetensors")
    expected = load_file(file)
    found = {key: torch.full_like(tensor, torch.nan) for key, tensor in expected.items()}
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state_dict_loader.load(found, storage_reader=hf_storage.HuggingFaceStorageReader(many))
    assert len(found) == 4
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


if __name__ == "__main__":
    main()
