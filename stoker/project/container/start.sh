#!/bin/sh
# Starts a worker in a container, once the entry point has unpacked the project into app/, beside this file.
#
#   start.sh install KEY    in an engine's own image, a Debian or Ubuntu. KEY names the installation
#   start.sh installed      in an image that was built from Stoker's Dockerfile
set -eu

root=$(cd "$(dirname "$0")" && pwd)
runtime=$root/runtime
system=$runtime/system
saved=/runpod-volume/stoker/installations
cause="its entry point failed" # if the script ends here

# `stoker deploy` looks for these words in the log.
trap 'echo "Stoker cannot start: $cause." >&2' EXIT
trap 'trap - EXIT; exit 143' TERM

# Python is unpacked and not installed. That spares dpkg's scripts, and leaves it in a folder that can be saved.
fetch_python() {
    mkdir -p "$scratch/partial" "$system"
    apt-get update -qq -o Acquire::Languages=none -o Acquire::Retries=3
    apt-get install -qq --download-only --no-install-recommends -o Acquire::Retries=3 \
        -o Dir::Cache::archives="$scratch" python3 python3-pip-whl tini >/dev/null
    find "$scratch" -name '*.deb' | xargs -r -P 4 -I DEB dpkg-deb --extract DEB "$system"
}

# apt has fetched only what the image lacks.
found() {
    if [ -e "$system$1" ]; then echo "$system$1"; else echo "$1"; fi
}

install() {
    scratch=$(mktemp -d)
    chmod 755 "$scratch" # apt downloads as another user
    cause="apt-get could not fetch Python"
    fetch_python
    python=$(found /usr/bin/python3)

    cause="its packages could not be installed"
    # pip only fetches uv, which is many times faster. Run from its archive, pip would be compiled twice.
    "$python" -I -m zipfile --extract "$(found /usr/share/python-wheels)"/pip-*.whl "$scratch/pip"
    PIP_ROOT_USER_ACTION=ignore "$python" -I "$scratch/pip/pip" install --quiet --no-compile --no-cache-dir \
        --disable-pip-version-check --target "$scratch/uv" "$(grep '^uv==' "$root/worker-requirements.txt")"
    uv() { "$scratch/uv/bin/uv" --quiet --no-config --cache-dir "$scratch/cache" "$@"; }
    uv venv --python "$python" "$runtime/venv"
    grep -v '^uv==' "$root/worker-requirements.txt" | uv pip install --python "$runtime/venv" --no-deps -r -
    echo "$root/code" >"$(echo "$runtime"/venv/lib/python*/site-packages)/stoker.pth"

    cause="the project's requirements.txt could not be installed"
    [ ! -s "$root/packages.txt" ] || uv pip install --python "$runtime/venv" -r "$root/packages.txt"
    rm -rf "$scratch"
    echo "$key" >"$root/installed"
}

is_installed() {
    [ "$(cat "$root/installed" 2>/dev/null)" = "$key" ]
}

# One archive, because a volume is slow with small files. Its last member shows that it is whole.
restore() {
    [ -f "$saved/$key.tar" ] && tar -xf "$saved/$key.tar" -C "$root" && is_installed
}

save() {
    mkdir -p "$saved" && draft=$(mktemp "$saved/draft.XXXXXXXX") || return 1
    "$runtime/venv/bin/python" -I -m compileall -qq -j 0 "$runtime" || true
    find "$saved" -type f -mtime +30 -delete
    tar -cf "$draft" -C "$root" runtime installed && mv "$draft" "$saved/$key.tar" && return
    rm -f "$draft"
    return 1
}

# Each engine's own entry point, which this replaces, finds its programs there.
find_engine() {
    if [ -x /app/llama-server ]; then
        export PATH="$PATH:/app" LD_LIBRARY_PATH="/app:$LD_LIBRARY_PATH"
    elif [ -d /usr/src/.venv/bin ]; then
        export PATH="/usr/src/.venv/bin:$PATH"
    fi
}

in_an_engines_image() {
    key=$1
    began=$(date +%s)
    libraries=lib/$(uname -m)-linux-gnu
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$system/usr/$libraries:$system/$libraries"
    if is_installed || restore; then
        echo "Start-up: reused the installation, in $(($(date +%s) - began)) s" >&2
    else
        rm -rf "$runtime"
        install
        [ ! -d /runpod-volume ] || save || echo "The installation could not be saved on the volume." >&2
        echo "Start-up: installed Stoker in $(($(date +%s) - began)) s" >&2
    fi
    find_engine
    cause="Python could not be run"
    exec "$(found /usr/bin/tini)" -s -- "$runtime/venv/bin/python" -I -u -m stoker.entry
}

in_stokers_image() {
    cause="the image was not built from Stoker's Dockerfile"
    [ -x "$root/venv/bin/stoker" ]
    cause="the files above are not the same in the image and in the folder. Build the image again"
    [ ! -s "$root/expected.sha256" ] || sha256sum --quiet --check "$root/expected.sha256" >&2
    if [ -s "$root/packages.txt" ] && ! cmp -s requirements.txt "$root/installed"; then
        cause="the project's requirements.txt could not be installed"
        "$root/venv/bin/pip" install --quiet --no-cache-dir -r requirements.txt
    fi
    exec tini -s -- "$root/venv/bin/stoker" worker
}

mkdir -p "$root/app"
cd "$root/app"
if [ "$1" = install ]; then in_an_engines_image "$2"; else in_stokers_image; fi
