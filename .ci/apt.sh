# shellcheck shell=bash
# Sourced by the scripts that install Debian packages.

# Sets `as_root` and `apt`, and updates the package lists. Where that cannot be done, says what is lost ($1) and fails.
open_apt() {
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    if ! command -v apt-get >/dev/null; then
        echo "${0##*/}: no apt-get, so $1" >&2
        return 1
    elif ((EUID != 0)); then
        sudo --non-interactive true 2>/dev/null || { echo "${0##*/}: not root, so $1" >&2; return 1; }
        as_root=(sudo "${as_root[@]}")
    fi
    apt=("${as_root[@]}" apt-get --quiet=2 -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update || true  # an unreachable third-party source fails it; the install fails if ours did
}

# Sets `release` to the flags that take a package from the backports on Debian 12, and to none elsewhere.
# shellcheck disable=SC2034  # the caller reads it
open_backports() {
    release=()
    # shellcheck source=/dev/null
    [[ $(. /etc/os-release && echo "${VERSION_CODENAME:-}") == bookworm ]] || return 0
    release=(--target-release bookworm-backports)
    [[ -z $(mirror_of bookworm-backports) ]] || return 0
    local mirror
    mirror=$(mirror_of bookworm)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?no Debian source found} bookworm-backports main" |
        "${as_root[@]}" tee /etc/apt/sources.list.d/bookworm-backports.list >/dev/null
    "${apt[@]}" update || true
}

mirror_of() {
    # shellcheck disable=SC2016  # apt expands the field
    apt-get indextargets --format '$(REPO_URI)' "Release: $1" | sort -u | sed -n 1p
}
