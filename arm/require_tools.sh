#!/bin/sh
# require_tools.sh PROGRAM_OR_FILE:PACKAGE...  Fails and lists the Debian packages to install, if any is missing.
set -eu

missing=
for pair in "$@"; do
    command -v "${pair%:*}" >/dev/null || test -e "${pair%:*}" || missing="$missing ${pair#*:}"
done
if [ -n "$missing" ]; then
    echo "The ARM build needs more tools. On Debian or Ubuntu: sudo apt install$missing" >&2
    exit 1
fi
