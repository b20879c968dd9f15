"""The headers that generated code includes, and digests of them for the keys of builds."""

import functools
import platform
import re
from collections.abc import Iterable
from pathlib import Path

import dace

from sdfg_mma import toolchain
from sdfg_mma.building.fingerprint import PACKAGE, digest_of_files

OURS, DACE = PACKAGE / "codegen" / "include", Path(dace.__file__).parent / "runtime" / "include"
_EXCERPTS = PACKAGE / "building" / "include"
DEVICE_EXCERPT, HOST_EXCERPT = _EXCERPTS / "device", _EXCERPTS / "host"
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


@functools.cache
def device_digest() -> str:
    ours = (file for pattern in ("*.cuh", "integers.h", "sizes.h") for file in OURS.rglob(pattern))
    files = [*ours, *_EXCERPTS.glob("*.cuh"), *DEVICE_EXCERPT.rglob("*.h")]
    return f"{digest_of_files(files)} {_installation()}"


@functools.cache
def host_digest() -> str:
    files = [*OURS.rglob("*.h"), *OURS.rglob("*.cpp"), *HOST_EXCERPT.rglob("*.h")]
    return f"{digest_of_files(files)} {_installation()} {platform.machine()}"


def users_headers(codes: Iterable[str], folders: list[Path]) -> list[Path]:
    """What the code includes by an absolute path or from these folders, and so on."""
    found: list[Path] = []
    pending = [(code, folders) for code in codes]
    while pending:
        code, places = pending.pop()
        for name in _INCLUDE.findall(code):
            candidates = [Path(name)] if Path(name).is_absolute() else [place / name for place in places]
            file = next((one.resolve() for one in candidates if one.is_file()), None)
            if file and file not in found:
                found.append(file)
                pending.append((file.read_text(errors="replace"), [file.parent, *folders]))
    return found


def _installation() -> str:
    """The compilers are left out, since a machine that only runs has none. CUDA's major release decides what loads."""
    return " ".join([dace.__version__, *(file.name for file in toolchain.runtimes_in_wheels())])
