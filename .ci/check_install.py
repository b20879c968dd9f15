"""Installs the package outside the checkout, and runs the README's program there, as a new user would.

The environment is not activated, and the only CUDA compiler in sight is that of the extra.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUTES = {"3.11": "wheel", "3.12": "git", "3.13": "wheel"}
CUDA_TOOLS = {"nvcc", "ptxas", "cuobjdump", "nvdisasm"}
AFTER_THE_README = """
assert "site-packages" in sdfg_mma.__file__ and run.counters.kernels[0].startswith("mma_warp_specialized")
assert "HGMMA" in "".join(kernel.sass for kernel in run.kernels)
assert "<svg" in sdfg_mma.display.draw_outline(run).svg
mm.to_sdfg().save("mm.sdfg")
sdfg_mma.testing.assert_same_graph(mm.to_sdfg(), dace.SDFG.from_file("mm.sdfg"))
"""


def output_of(*command: str | Path, folder: Path, environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def interpreter(version: str, folder: Path) -> Path:
    """From PATH or pyenv, else from conda-forge."""
    if found := shutil.which(f"python{version}"):
        ask = [found, "-c", "import ensurepip, sys; print(sys.executable)"]
        answer = subprocess.run(ask, env=os.environ | {"PYENV_VERSION": version}, capture_output=True, check=False)
        if answer.returncode == 0:
            return Path(answer.stdout.decode().strip())
    if not shutil.which("micromamba"):
        sys.exit(f"Python {version} was not found: install it, or micromamba.")
    output_of(
        "micromamba", "create", "-y", "-p", folder / "conda", "-c", "conda-forge", f"python={version}", folder=folder
    )
    return folder / "conda" / "bin" / "python"


def repository_of_the_working_tree(folder: Path) -> Path:
    ignored = shutil.ignore_patterns(".git", *(ROOT / ".gitignore").read_text().replace("/", "").split())
    shutil.copytree(ROOT, source := folder / "source", symlinks=True, ignore=ignored)
    for step in (["init"], ["add", "--all"], ["commit", "--message", "Install"]):
        output_of("git", "-c", "user.name=CI", "-c", "user.email=", *step, folder=source)
    return source


def install(version: str, route: str, folder: Path) -> Path:
    """Returns the folder of the environment's programs."""
    output_of(interpreter(version, folder), "-m", "venv", "venv", folder=folder)
    pip, source = folder / "venv" / "bin" / "pip", repository_of_the_working_tree(folder)
    url = f"git+file://localhost{source}"  # older pips insist on a host
    if route == "wheel":
        output_of(pip, "wheel", "--no-deps", source, folder=folder)
        url = next(folder.glob("*.whl")).as_uri()
    output_of(pip, "install", f"sdfg_mma[cuda13] @ {url}", folder=folder)
    shutil.rmtree(source)
    return pip.parent


def use(programs: Path, folder: Path) -> None:
    (tools := folder / "tools").mkdir()
    for tool in Path("/usr/bin").iterdir():
        if tool.name not in CUDA_TOOLS:
            (tools / tool.name).symlink_to(tool)
    bare = {"HOME": str(folder), "PATH": str(tools), "CUDA_VISIBLE_DEVICES": ""}

    def run(program: str, *arguments: str) -> str:
        return output_of(programs / program, *arguments, folder=folder, environment=bare)

    diagnosis = run("sdfg-mma", "doctor")
    assert re.search(rf"^nvcc +ok .*{re.escape(str(folder))}", diagnosis, re.MULTILINE), diagnosis
    readme = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    (folder / "readme.py").write_text(readme + AFTER_THE_README)
    assert "wgmma" in run("python", "readme.py")
    assert "mma.sync" in run("sdfg-mma", "expand", "mm.sdfg", "-o", "expanded.sdfgz", "--arch", "sm_80")


def check(version: str) -> str:
    route = ROUTES.get(version, "wheel")
    with tempfile.TemporaryDirectory() as folder:
        use(install(version, route, Path(folder)), Path(folder))
    return f"Python {version}, installed from {route}: ok"


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        print(*pool.map(check, sys.argv[1:] or ROUTES), sep="\n")
