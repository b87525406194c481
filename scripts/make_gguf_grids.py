"""Writes the lattices that GGUF's `IQ` block types index, from the `gguf` package.

Each file in src/dtype/expand/grids holds its points one after another, a signed byte for each
coordinate. The points are part of the format, which ggml defines.
"""

from pathlib import Path

from gguf import quants

GRIDS = Path(__file__).resolve().parent.parent / "src/dtype/expand/grids"


def main() -> None:
    for name in ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]:
        block_type = getattr(quants, name)
        block_type.init_grid()
        (GRIDS / f"{name.lower()}.bin").write_bytes(block_type.grid.astype("i1").tobytes())


if __name__ == "__main__":
    main()
