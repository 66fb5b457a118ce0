# shellcheck shell=bash
# Fetches Debian's kernels, and a QEMU that has the igb card, into a cache. Source it from the top of
# the repository, after install.sh. apt runs with lists of its own, so the machine's stay as they are.

GUEST_CACHE=$(realpath -m "${GUEST_CACHE:-${CARGO_TARGET_DIR:-target}/guests}")
declare -A KERNEL_SUITES=([5.10]=bullseye [6.1]=bookworm [6.12]=bookworm-backports [newest]=trixie-backports)

machine_suite() { sed -n 's/^VERSION_CODENAME=//p' /etc/os-release; }

debian_mirror() {
    local mirror=${DEBIAN_MIRROR:-}
    if [[ -z $mirror ]] && grep -qx ID=debian /etc/os-release; then
        # shellcheck disable=SC2016 # apt expands it.
        mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
            "Release: $(machine_suite)" 'Component: main' | sed -n 1p)
    fi
    [[ -n $mirror ]] || die "apt knows no Debian mirror here; set DEBIAN_MIRROR to the URL of one"
    echo "$mirror"
}

# private_apt DIRECTORY SUITE...: fetches the suites' lists, and sets APT to the options that use them.
private_apt() {
    local state=$1 mirror suite
    mirror=$(debian_mirror)
    need_packages debian-archive-keyring
    mkdir -p "$state"/{lists,archives}/partial
    for suite in "${@:2}"; do
        echo "deb [arch=amd64 target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done >"$state/sources.list"
    # The machine's hooks would act on the machine's own lists.
    cat >"$state/apt.conf" <<END
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Dir::Etc::SourceList "$state/sources.list";
Dir::Etc::SourceParts "-";
Dir::State::Lists "$state/lists";
Dir::Cache "$state";
Dir::Cache::pkgcache "pkgcache.bin";
Debug::NoLocking "true";
APT::Sandbox::User "$(id -un)";
Acquire::Retries "3";
END
    APT=(-qq -c "$state/apt.conf")
    apt-get "${APT[@]}" --error-on=any update >&2
}

# The packages that hold a suite's kernel and its modules. Newer ones come in parts.
kernel_packages() {
    local image parts
    image=$(apt-cache "${APT[@]}" -o Dir::State::status=/dev/null depends linux-image-amd64 |
        grep -oE 'linux-image-[0-9][^ >]*')
    parts=$(apt-cache "${APT[@]}" depends "$image" | grep -oE 'linux-(base|binary|modules)-[0-9][^ >]*') || true
    echo "${parts:-$image}"
}

# need_kernel NAME: sets KERNEL to a directory with `vmlinuz` and `lib/modules`.
need_kernel() {
    local suite=${KERNEL_SUITES[$1]:-} work package packages modules
    [[ -n $suite ]] || die "there is no kernel \"$1\"; choose from: ${!KERNEL_SUITES[*]}"
    KERNEL=$GUEST_CACHE/linux-$1
    [[ ! -d $KERNEL ]] || return 0
    say "fetching the kernel of Debian $suite into $KERNEL"
    work=$GUEST_CACHE/partial
    rm -rf "$work"
    private_apt "$work/apt" "$suite"
    packages=$(kernel_packages)
    mkdir -p "$work"/{files,kernel/lib/modules}
    for package in $packages; do
        (cd "$work" && apt-get "${APT[@]}" download "$package" >&2)
        dpkg-deb --fsys-tarfile "$work/$package"_*.deb | tar -x -C "$work/files" \
            --exclude={sound,gpu,media,wireless,scsi,iio,staging,infiniband,usb,comedi}
    done
    modules=$(find "$work/files" -type d -path '*/lib/modules/*' -prune)
    find "$work/files" -type f -name 'vmlinuz*' -size +1M -exec mv {} "$work/kernel/vmlinuz" \;
    mv "$modules" "$work/kernel/lib/modules/"
    # Some kmod look below /usr.
    ln -s . "$work/kernel/usr"
    depmod --basedir "$work/kernel" "${modules##*/}"
    mv "$work/kernel" "$KERNEL"
    rm -rf "$work"
}

has_igb() { "$@" -device help 2>/dev/null | grep '^name "igb"' >/dev/null; }

# Sets QEMU to the command. Debian 12 has too old a one, so there its backport is unpacked in the cache.
need_qemu() {
    local home=$GUEST_CACHE/qemu work=$GUEST_CACHE/partial suite package
    local libraries=$home/usr/lib/x86_64-linux-gnu
    local unpacked=(env "LD_LIBRARY_PATH=$libraries:$home/lib/x86_64-linux-gnu" "QEMU_MODULE_DIR=$libraries/qemu"
        "$home/usr/bin/qemu-system-x86_64" -L "$home/usr/share/qemu" -L "$home/usr/share/seabios")
    QEMU=(qemu-system-x86_64)
    if has_igb "${QEMU[@]}"; then return; fi
    if ! has_igb "${unpacked[@]}"; then
        suite=$(machine_suite)
        if [[ $suite != bookworm ]]; then
            need_packages qemu-system-x86
            has_igb "${QEMU[@]}" || die "guests need QEMU 8 or later"
            return
        fi
        say "fetching QEMU from $suite-backports into $home"
        rm -rf "$work" "$home"
        private_apt "$work/apt" "$suite" "$suite-backports"
        apt-get "${APT[@]}" install --download-only --no-install-recommends \
            --target-release "$suite-backports" qemu-system-x86 >&2
        for package in "$work"/apt/archives/*.deb; do
            dpkg-deb --extract "$package" "$work/qemu"
        done
        mv "$work/qemu" "$home"
        rm -rf "$work"
    fi
    QEMU=("${unpacked[@]}")
}
