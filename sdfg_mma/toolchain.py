"""Where the CUDA tools are. An nvcc on PATH is preferred to the wheels', unless it is too old for some GPU."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from sdfg_mma.errors import MissingTool, MmaError, ToolFailure

INSTALL_THE_EXTRA = 'install the extra, `pip install ".[cuda13]"` in a clone of sdfg_mma'
_OF_THE_TOOLKIT = ("nvcc", "cuobjdump", "nvdisasm")
_FIRST_RELEASES = {0: (12, 0), 89: (12, 4), 90: (12, 0), 100: (12, 8)}  # from each compute capability on
_REMEDIES = {
    "nvcc": f"{INSTALL_THE_EXTRA}, or put a CUDA toolkit's nvcc on PATH",
    "g++": "install a C++20 compiler, such as Debian's package g++",
    "cmake": "run `pip install cmake`",
    "compute-sanitizer": 'run `pip install "cuda-toolkit[sanitizer]==13.0.*"`',
}


def find_tool(name: str) -> Path:
    """The program `name`, from PATH, the NVIDIA wheels or this interpreter's scripts."""
    if name in _OF_THE_TOOLKIT and (own := _in_newer_wheel(name)):
        return own
    in_scripts = shutil.which(name, path=sysconfig.get_path("scripts"))
    preferred = name == "cmake" and in_scripts  # a build too takes the one that DaCe installs
    in_wheels = (str(file) for file in _in_wheels(f"bin/{name}") if file.is_file())
    if found := preferred or shutil.which(name) or next(in_wheels, None) or in_scripts:
        return Path(found)
    raise MissingTool(f"{name} was not found: {_REMEDIES.get(name, INSTALL_THE_EXTRA)}.")


def check_can_build(target: str) -> None:
    """`target` is as in "90a"."""
    number = int(re.sub(r"\D", "", target))
    needed = _FIRST_RELEASES[max(first for first in _FIRST_RELEASES if first <= number)]
    if (release := cuda_release()) < needed:
        found, wanted = ("{}.{}".format(*one) for one in (release, needed))
        raise MissingTool(
            f"{find_tool('nvcc')} is of CUDA {found}, and sm_{target} needs {wanted}: {INSTALL_THE_EXTRA}."
        )


def toolkit_root() -> Path:
    """The folder that holds nvcc's `bin`, `include` and libraries."""
    return _root_of(find_tool("nvcc"))


def cuda_release() -> tuple[int, int]:
    return _release_of(find_tool("nvcc"))


def library_folders() -> list[Path]:
    """The toolkit's, then the wheels'."""
    root = toolkit_root()
    return [root / "lib64", root / "lib", *root.glob("lib/*-linux-gnu"), *_in_wheels("lib")]


def runtime_library() -> Path:
    name = f"libcudart.so.{cuda_release()[0]}"
    for folder in library_folders():
        if (folder / name).exists():
            return folder / name
    raise MissingTool(f"{name} was not found beside {find_tool('nvcc')}: {INSTALL_THE_EXTRA}.")


def runtimes_in_wheels() -> list[Path]:
    return _in_wheels("lib/libcudart.so.*")


def toolkit_for_cmake() -> Path:
    """The toolkit itself, unless it is the wheels': their files are linked into the layout that CMake expects."""
    wheel = toolkit_root()
    if wheel.resolve() not in [tools.parent.resolve() for tools in _in_wheels("bin")]:
        return wheel
    from dace.codegen.compiler import build_cache_root
    from filelock import FileLock  # slow to import

    # Not in our cache, which may be read-only or have a space in its path.
    root = Path(build_cache_root()).absolute() / f"toolkit-{hashlib.sha256(bytes(wheel)).hexdigest()[:12]}"
    links = {root / "include": wheel / "include", root / "nvvm": wheel / "nvvm", root / "lib64": root / "lib"}
    links |= {root / folder / file.name: file for folder in ("bin", "lib") for file in (wheel / folder).iterdir()}
    for library in (wheel / "lib").glob("*.so.*"):
        links.setdefault(root / "lib" / f"{library.name.partition('.so')[0]}.so", library)
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{root}.lock"):
        for link, target in links.items():
            if not link.is_symlink():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(target)
    return root


def run_tool(name: str, *arguments: str | Path) -> str:
    """Runs a tool and returns all that it printed."""
    environment = dict(os.environ)
    if name == "cuobjdump" and "-sass" in arguments:
        environment["NVDISASM_PATH"] = str(find_tool("nvdisasm").parent)
    command = [find_tool(name), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    except OSError as error:
        raise MmaError(f"{command[0]} cannot be started ({error.strerror}): install it again.") from error
    if done.returncode:
        raise ToolFailure(f"{name} failed with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def _in_newer_wheel(name: str) -> Path | None:
    on_path, compilers, tools = shutil.which("nvcc"), _in_wheels("bin/nvcc"), _in_wheels(f"bin/{name}")
    is_old = on_path and compilers and _release_of(Path(on_path)) < max(_FIRST_RELEASES.values())
    return tools[-1] if is_old and tools else None


@functools.cache
def _root_of(nvcc: Path) -> Path:
    # The nvcc on PATH may be a wrapper script, so ask it where it lives.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=False)
    for line in plan.stderr.splitlines():
        if line.startswith("#$ TOP="):
            return Path(os.path.normpath(line.removeprefix("#$ TOP=").strip()))
    return nvcc.resolve().parent.parent


@functools.cache
def _release_of(nvcc: Path) -> tuple[int, int]:
    """(0, 0) for one that does not start."""
    with contextlib.suppress(OSError):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
        if found := re.search(r"release (\d+)\.(\d+)", banner):
            return int(found[1]), int(found[2])
    return 0, 0


def _in_wheels(pattern: str) -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    namespaces = (spec.submodule_search_locations or []) if spec else []
    return [found for namespace in namespaces for found in sorted(Path(namespace).glob(f"*/{pattern}"))]
