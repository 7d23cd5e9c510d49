#!/bin/sh
# install_python.sh aarch64|armhf DIRECTORY HOST_PYTHON
# Unpacks Debian's Python for that architecture, and writes DIRECTORY/python, which runs it under qemu.
set -eu

script_directory=$(dirname "$0")
. "$script_directory/architecture.sh"
"$script_directory/require_tools.sh" "${qemu%% *}:qemu-user" mmdebstrap:mmdebstrap \
    /usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring

case $1 in
aarch64) packages=libstdc++6,libgcc-s1 ;;
armhf) packages=python3-onnxruntime,lib$python-dev ;; # The headers are for msgspec.
esac
root=$2/root
rm -rf "$root"
mkdir -p "$2"
# Extracting runs nothing from the packages, so it needs neither root nor a chroot.
mmdebstrap --quiet --mode=chrootless --arch=$debian_architecture --variant=extract \
    --include=base-files,python3,$packages $debian_release "$root"

if [ "$1" = aarch64 ]; then
    # Under qemu 7, onnxruntime would read the host's /proc/cpuinfo, and crash because it lists no ARM processor.
    mkdir -p "$root/proc"
    for processor in $(seq 0 $(($(getconf _NPROCESSORS_CONF) - 1))); do
        printf 'processor\t: %s\nFeatures\t: fp asimd evtstrm crc32 cpuid\nCPU implementer\t: 0x41\n' "$processor"
        printf 'CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd03\nCPU revision\t: 4\n\n'
    done >"$root/proc/cpuinfo"
else
    # The packages' installation scripts would create these links.
    ln -s blas/libblas.so.3 lapack/liblapack.so.3 "$root/usr/lib/$triplet"
    # msgspec has no wheel for armhf. pip compiles it on a board; here the host's pip runs the cross-compiler.
    # -L precedes the host's library directory, which Debian's Python adds to the linker's arguments.
    CC="$triplet-gcc -I$root/usr/include/$python -idirafter $root/usr/include" \
        LDSHARED="$triplet-gcc -shared -L/usr/$triplet/lib" \
        CFLAGS="-O1 -DNDEBUG" SETUPTOOLS_EXT_SUFFIX=.so "$3" -m pip install --quiet --no-cache-dir --no-compile \
        --no-binary msgspec --target "$root/usr/lib/python3/dist-packages" msgspec
fi

# -P keeps the checkout, with its x86 module, off the path; -0 sets sys.executable.
cat >"$2/python" <<SCRIPT
#!/bin/sh
script_directory=\$(dirname "\$0")
export PYTHONHOME="\$script_directory/root/usr" PYTHONPATH="\$script_directory/packages" PYTHONNOUSERSITE=1
unset PYTHONDONTWRITEBYTECODE
exec $qemu -L "\$script_directory/root" -0 "\$0" "\$script_directory/root/usr/bin/$python" -P "\$@"
SCRIPT
chmod +x "$2/python"
