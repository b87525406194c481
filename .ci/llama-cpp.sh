# shellcheck shell=bash
# Source this to have conda-forge's llama.cpp in the folder `$llama_cpp`. It is installed once.

llama_cpp="${XDG_CACHE_HOME:-$HOME/.cache}/paramtree/llama-cpp-9222"
[ -e "$llama_cpp/installed" ] || {
    rm -rf "$llama_cpp"
    micromamba create --yes --quiet --prefix "$llama_cpp" --channel conda-forge 'llama.cpp=9222=cpu*' &&
        touch "$llama_cpp/installed"
}
