#!/usr/bin/env bash
# Uses the last commit as other projects would: installed, through FetchContent, and through pip.
#
#   tests/slow/packaging.sh [MODEL]    MODEL is the one on which Python is timed against C++
#
# The FetchContent build is shared, and takes its libraries from OTHER_LIBRARIES if that is set,
# for instance to a conda environment. ccache saves two of the three optimized builds.
set -euo pipefail

root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
commit=$(git -C "$root" rev-parse HEAD)
demo=$root/tools/demo/fashion_cnn.onnx
timed_model=$(realpath "${1:-$demo}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export TMPDIR=$work CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 CMAKE_GENERATOR=Ninja
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CXX=${CXX:-c++}  # pip would name it otherwise, which ccache takes for another compiler.
command -v ccache >/dev/null && export CMAKE_CXX_COMPILER_LAUNCHER=ccache

say() { printf '\n== %s\n' "$*"; }
fail() { echo "FAILED: $*" >&2 && exit 1; }
quietly() { "$@" >log 2>&1 || { tail -n 40 log && fail "$*"; }; }
lowers_demo() { "$@" | grep 'Integer: 4 of 4' || fail "$*"; }

# check_host FOLDER [CMAKE_OPTION...]
check_host() {
  quietly cmake -S host -B "$@" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
  quietly cmake --build "$1"
  lowers_demo "$1/lower_file" "$demo" int.onnx
  quietly "$1/custom_op" source/tools/examples/custom_op.lowbit
  quietly prefix/bin/lowbit convert source/tools/examples/custom_op_model.lowbit -o custom.onnx
  "$1/custom_op" custom.onnx custom-int.onnx | grep 'Verification passed' || fail "custom_op"
  local command
  command=$(grep '"command".*host/lower_file.cc' "$1/compile_commands.json")
  [[ $command != *@( -W| -f|eigen)* ]] || fail "flags leak into the host: $command"
  [[ $(ctest --test-dir "$1" -N) == *'Total Tests: 0'* ]] || fail "tests leak into the host"
}

# check_pip_install FOLDER REQUIREMENT
check_pip_install() {
  python3 -m venv "$1"
  quietly "$1/bin/pip" install --config-settings build-dir=build "$2"
  lowers_demo "$1/bin/lowbit" lower "$demo" -o int.onnx
  lowers_demo "$1/bin/python" -c "import lowbit; print(lowbit.lower('$demo', 'int.onnx'))"
  compgen -G "$1/lib/*/site-packages/lowbit/_lowbit.pyi" >/dev/null || fail "no type stubs"
}

git clone --quiet "$root" source
cp -r source/tests/slow/host host
cp source/tools/examples/{lower_file,custom_op}.cc host

say "find_package"
quietly cmake -S source -B source/build -DLOWBIT_BUILD_TESTS=OFF
quietly cmake --build source/build
quietly cmake --install source/build --prefix prefix --strip
if grep -rE '#include [<"](Eigen|unsupported|nlohmann|protozero|pugi|minizip|CLI)' prefix/include; then
  fail "a public header includes a private dependency"
fi
check_host installed -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_BUILD_TYPE=Release
size=$(stat -c %s prefix/bin/lowbit)
echo "The stripped program has $size bytes."
((size < 8000000)) || fail "the program is above 8 MB"

say "pip install of a wheel"
quietly python3 -m pip wheel --no-deps --config-settings build-dir=build-wheel ./source
check_pip_install from-wheel "$work"/lowbit-*.whl

say "pip install from git"
check_pip_install from-git "git+file://$root@$commit"

say "Times"
from-wheel/bin/python - "$demo" "$timed_model" <<'EOF'
import subprocess, sys, timeit
import lowbit

def least_ms(work): return 1000 * min(timeit.repeat(work, number=1, repeat=40))

demo, model = sys.argv[1:]
command = ["prefix/bin/lowbit", "lower", demo, "-o", "int.onnx"]
process = least_ms(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
rounds = [(float(subprocess.check_output(["installed/time_lowering", model, "int.onnx"])),
           least_ms(lambda: lowbit.lower(model, "int.onnx"))) for _ in range(3)]
cpp, python = map(min, zip(*rounds))
print(f"The demo as a process: {process:.1f} ms. {model}: C++ {cpp:.2f} ms, Python {python:.2f} ms.")
EOF

say "FetchContent"
check_host fetched -DLOWBIT_URL="file://$root" -DLOWBIT_TAG="$commit" -DBUILD_SHARED_LIBS=ON \
   -DCMAKE_PREFIX_PATH="${OTHER_LIBRARIES:-}"
