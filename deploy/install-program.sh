#!/bin/sh
# Puts a program in .venv/programs/bin unless it is on PATH already. Needs no root. Homebrew uses its own prefix.
#   install-program.sh PROGRAM DEBIAN_AND_CONDA_PACKAGE HOMEBREW_FORMULA
set -eu
program=$1 package=$2 formula=$3
prefix=$PWD/.venv/programs
command -v "$program" >/dev/null && exit 0
echo "Installing $package into .venv/programs" >&2

link() {
    mkdir -p "$prefix/bin"
    ln -sf "$1"/bin/"$program" "$1"/bin/"$package" "$prefix/bin" 2>/dev/null || true
    "$prefix/bin/$program" --version >/dev/null 2>&1
}

from_conda() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) &&
        "$conda" create --quiet --yes --prefix "$prefix/$package" --override-channels -c conda-forge "$package" >&2 &&
        link "$prefix/$package"
}

# Unpacks the package and the libraries that this machine lacks, using private apt package lists.
from_debian() {
    command -v apt-get >/dev/null || return 1
    root=$prefix/$package
    mkdir -p "$root/lists/partial" "$root/cache/archives/partial" "$prefix/bin"
    set -- -qq -o Dir::State::Lists="$root/lists" -o Dir::Cache="$root/cache" -o Debug::NoLocking=1 \
        -o APT::Sandbox::User="$(id -un)"
    apt-get "$@" update >/dev/null 2>&1 || true
    apt-get "$@" install --yes --reinstall --download-only --no-install-recommends "$package" >&2 || return 1
    for archive in "$root"/cache/archives/*.deb; do dpkg-deb -x "$archive" "$root" || return 1; done
    rm -rf "$root/lists" "$root/cache"
    for name in "$program" "$package"; do
        cat >"$prefix/bin/$name" <<WRAPPER
#!/bin/sh
root=\$(dirname "\$0")/../$package
LD_LIBRARY_PATH=\$root/usr/lib/$(uname -m)-linux-gnu exec "\$root/usr/bin/$name" "\$@"
WRAPPER
        chmod +x "$prefix/bin/$name"
    done
    "$prefix/bin/$program" --version >/dev/null 2>&1
}

from_homebrew() {
    command -v brew >/dev/null && brew install "$formula" >&2
}

from_debian || from_conda || from_homebrew || {
    rm -f "$prefix/bin/$program"
    echo "Could not install $package with apt-get, conda or Homebrew." >&2
    exit 1
}
