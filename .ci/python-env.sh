# shellcheck shell=bash
# Source this to put a Python with CPU PyTorch, safetensors, transformers, JAX, gguf, NumPy, ruff
# and mypy on PATH. It is installed once, outside the checkout, and again whenever this file changes.

install_python_env() {
    local prefix=$1
    local packages=('numpy=2.*' 'safetensors=0.8.*' 'transformers=5.*')
    # conda-forge's JAX and PyTorch need different builds of abseil.
    local from_pip=(jax accelerate 'gguf==0.19.*' 'ruff==0.17.*' 'mypy==2.5.*')
    rm -rf "$prefix"
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
            python=3.12 pip 'pytorch-cpu=2.13.*' "${packages[@]}" &&
            "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore "${from_pip[@]}"
    else
        # On Linux, this PyTorch brings gigabytes of CUDA libraries, unless PIP_EXTRA_INDEX_URL
        # names an index that has the CPU build.
        python3 -m venv "$prefix" &&
            "$prefix/bin/python" -m pip install --quiet \
                'torch==2.13.*' "${packages[@]/=/==}" "${from_pip[@]}"
    fi && touch "$prefix/installed"
}

python_env="${XDG_CACHE_HOME:-$HOME/.cache}/paramtree/python-$(cksum <"${BASH_SOURCE[0]}" | cut -d' ' -f1)"
[ -e "$python_env/installed" ] || install_python_env "$python_env" || return
export PATH="$python_env/bin:$PATH"
