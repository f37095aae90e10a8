# What the other scripts share. They source this after changing to the top of the clone.

PATH=$PATH:/usr/sbin:/sbin

find_uv() {
    uv=$(command -v uv) && "$uv" --version >/dev/null 2>&1 && return
    uv=.tools/uv/bin/uv
    PATH=$PWD/.tools/uv/bin:$PATH  # the tests of installing use it too
    [ -x $uv ] && return
    echo "Installing uv into .tools/uv" >&2
    python3 -m pip install --quiet --no-cache-dir --target .tools/uv uv 2>/dev/null && return
    python3 -m venv .tools/uv >&2 && .tools/uv/bin/pip install --quiet --no-cache-dir uv && return
    echo "This needs uv, or a python3 with pip or venv (on Debian: apt install python3-venv)." >&2
    exit 1
}

# Makes .venv from the lock file. Arguments go to `uv sync`.
make_venv() {
    find_uv
    [ -w "${XDG_CACHE_HOME:-${HOME:-/nonexistent}}" ] || export UV_CACHE_DIR=.tools/uv-cache
    UV_PROJECT_ENVIRONMENT=.venv "$uv" sync --quiet --frozen --inexact --compile-bytecode "$@" >&2
}

# Installs those of the Debian packages in scripts/packages/ that are missing.
install_packages() {
    command -v dpkg-query >/dev/null || {
        echo "Install the equivalents of scripts/packages/*.txt; tests skip what is missing." >&2
        return
    }
    missing=$(sort -u scripts/packages/*.txt | while read -r package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            printf '%s ' "$package"
    done)
    [ -n "$missing" ] || return 0
    if [ "$(id -u)" != 0 ]; then
        echo "Tests that need root or these packages will be skipped: $missing" >&2
        return
    fi
    echo "Installing $missing" >&2
    mkdir -p .tools
    # Debian starts each server that it installs, unless a policy forbids that.
    policy=/usr/sbin/policy-rc.d
    if [ -e "$policy" ]; then policy=; else printf '#!/bin/sh\nexit 101\n' >"$policy" && chmod +x "$policy"; fi
    failed=
    # shellcheck disable=SC2086
    { apt-get update && DEBIAN_FRONTEND=noninteractive \
        apt-get install -y --no-remove --no-install-recommends $missing; } >.tools/apt.log 2>&1 || failed=yes
    [ -z "$policy" ] || rm "$policy"
    [ -z "$failed" ] || { tail -n 20 .tools/apt.log >&2; exit 1; }
    # Nor shall the servers that the tests run start at the next boot.
    command -v systemctl >/dev/null || return 0
    for package in $missing; do
        grep -qFx "$package" scripts/packages/servers.txt || continue
        dpkg-query -L "$package" | sed -n 's|.*/systemd/system/\([^/@]*\.service\)$|\1|p' |
            xargs -r systemctl --quiet disable >>.tools/apt.log 2>&1
    done
}

# Unpacks chronyd into .tools/chrony. Installing it would remove the host's own time daemon.
unpack_chrony() {
    [ ! -x .tools/chrony/usr/sbin/chronyd ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || return 0
    mkdir -p .tools/chrony
    (cd .tools/chrony && apt-get update && apt-get download chrony && dpkg-deb --extract chrony_*.deb .) \
        >.tools/apt.log 2>&1 || { tail -n 20 .tools/apt.log >&2; exit 1; }
}

# pyverbs must match the host's libibverbs, so it comes from the distribution.
link_pyverbs() {
    found=$(/usr/bin/python3 -c 'import pyverbs; print(*pyverbs.__path__)' 2>/dev/null) || return 0
    ln -sfn "$found" "$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/pyverbs"
}
