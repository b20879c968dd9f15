"""Where the CUDA tools and the cache are. An nvcc on PATH is preferred to the wheels'."""

import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from sdfg_mma.errors import MmaError

INSTALL_THE_EXTRA = 'install the extra, `pip install ".[cuda13]"` in a clone of sdfg_mma'
_REMEDIES = {
    "nvcc": f"{INSTALL_THE_EXTRA}, or put a CUDA toolkit's nvcc on PATH",
    "g++": "install a C++20 compiler, such as Debian's package g++",
    "cmake": "run `pip install cmake`",
    "compute-sanitizer": 'run `pip install "cuda-toolkit[sanitizer]==13.0.*"`',
}


def cache_dir() -> Path:
    """The folder for everything that we build; SDFG_MMA_CACHE overrides it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sdfg_mma"
    folder = Path(os.environ.get("SDFG_MMA_CACHE") or default).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MmaError(f"Cannot create the build cache {folder} ({error}): point SDFG_MMA_CACHE elsewhere.") from error
    return folder


def find_tool(name: str) -> Path:
    """The program `name`, from PATH, the NVIDIA wheels or this interpreter's scripts."""
    in_scripts = shutil.which(name, path=sysconfig.get_path("scripts"))
    if found := (name == "cmake" and in_scripts) or shutil.which(
        name
    ):  # a build too prefers the one that DaCe installs
        return Path(found)
    for wheel in _wheel_roots():
        if (wheel / "bin" / name).is_file():
            return (_toolkit_from(wheel) if name == "nvcc" else wheel) / "bin" / name
    if in_scripts:
        return Path(in_scripts)
    raise MmaError(f"{name} was not found: {_REMEDIES.get(name, INSTALL_THE_EXTRA)}.")


def toolkit_root() -> Path:
    """The folder that holds nvcc's `bin`, `include` and libraries."""
    return _root_of(find_tool("nvcc"))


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
        raise MmaError(f"{name} failed with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


@functools.cache
def _root_of(nvcc: Path) -> Path:
    # The nvcc on PATH may be a wrapper script, so ask it where it lives.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=False)
    for line in plan.stderr.splitlines():
        if line.startswith("#$ TOP="):
            return Path(os.path.normpath(line.removeprefix("#$ TOP=").strip()))
    return nvcc.resolve().parent.parent


def _wheel_roots() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    namespaces = (spec.submodule_search_locations or []) if spec else []
    return [tools.parent for namespace in namespaces for tools in sorted(Path(namespace).glob("*/bin"))]


def _toolkit_from(wheel: Path) -> Path:
    """Links the wheels' files into the layout that CMake expects of a toolkit."""
    from filelock import FileLock  # slow to import

    root = cache_dir() / f"toolkit-{hashlib.sha256(bytes(wheel)).hexdigest()[:12]}"
    links = {root / "include": wheel / "include", root / "nvvm": wheel / "nvvm", root / "lib64": root / "lib"}
    links |= {root / folder / file.name: file for folder in ("bin", "lib") for file in (wheel / folder).iterdir()}
    for library in (wheel / "lib").glob("*.so.*"):
        links.setdefault(root / "lib" / f"{library.name.partition('.so')[0]}.so", library)
    with FileLock(f"{root}.lock"):
        for link, target in links.items():
            if not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
    return root
