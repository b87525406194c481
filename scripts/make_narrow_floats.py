"""Writes the value of each code of each narrow float, as `ml_dtypes` has them."""

from pathlib import Path

import ml_dtypes
import numpy as np

FILE = Path(__file__).parent.parent / "tests/data/narrow-floats.npz"
TYPES = {
    "f4": ("float4_e2m1fn", 16),
    "f6_e2m3": ("float6_e2m3fn", 64),
    "f6_e3m2": ("float6_e3m2fn", 64),
    "f8_e8m0": ("float8_e8m0fnu", 256),
    "f8_e4m3fnuz": ("float8_e4m3fnuz", 256),
    "f8_e5m2fnuz": ("float8_e5m2fnuz", 256),
}

if __name__ == "__main__":
    values = {
        ours: np.arange(count, dtype=np.uint8).view(getattr(ml_dtypes, theirs)).astype(np.float32)
        for ours, (theirs, count) in TYPES.items()
    }
    np.savez(FILE, allow_pickle=False, **values)
