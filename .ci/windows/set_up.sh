#!/usr/bin/env bash
# Builds a Windows machine with drives C: and D: in the folder $1, and installs Allograph as docs/installing.md says.
# $2 is the Python that gathers the wheels. Afterwards, `$1/python` starts the Windows one.
set -euo pipefail
for program in wine x86_64-w64-mingw32-gcc micromamba; do
  command -v "$program" >/dev/null || { echo "$program must be on the path: see docs/windows.md." >&2; exit 2; }
done
here=$(cd "$(dirname "$0")" && pwd)
mkdir "$1"
machine=$(cd "$1" && pwd)
host_python=$2

version=$("$host_python" -c 'import sysconfig; print(sysconfig.get_python_version())')
micromamba create --yes --quiet --prefix "$machine/conda" --platform win-64 --channel conda-forge "python=$version" pip
clone=$(cd "$here/../.." && pwd)
"$host_python" -m pip wheel --quiet --no-deps --wheel-dir "$machine/wheels" "$clone"
"$host_python" -m pip download --quiet --platform win_amd64 --only-binary :all: --dest "$machine/wheels" \
  "${clone}[xray,serve]" colorama pytest

cat >"$machine/settings" <<END
export WINEPREFIX='$machine/wine' WINEDEBUG=-all LC_ALL=C.UTF-8
# Microsoft's C runtime comes with Python, and is preferred to Wine's. A crash must not wait for a debugger.
# Wine 8 aborts on the WMI query of Python's platform module, which falls back to other calls without wbemprox.
export WINEDLLOVERRIDES='ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe,wbemprox=d'
END
cat >"$machine/python" <<END
#!/usr/bin/env bash
set -o pipefail
source '$machine/settings'
wine '$machine/conda/python.exe' "\$@" </dev/null 2>&1 | cat  # Windows Python starts only on a pipe or a console
END
chmod +x "$machine/python"

source "$machine/settings"
wine winecfg -v win10
mkdir "$machine/drive_d"
ln -s "$machine/drive_d" "$WINEPREFIX/dosdevices/d:"
random_library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
[ -e "$random_library" ] || x86_64-w64-mingw32-gcc -shared "$here/process_prng.c" -lbcrypt -o "$random_library"

"$machine/python" -m pip --isolated install --quiet --no-compile --no-warn-script-location \
  --no-index --find-links "Z:$machine/wheels" "allograph[xray,serve]" pytest
