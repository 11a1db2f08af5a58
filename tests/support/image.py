"""What the Dockerfile says of the GPU image. As a program, it runs the image's install step in a scratch environment.

That environment has stand-ins under the names and versions of the base image's own builds.
"""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
# For each base image: its Python, and each build's distribution, version and package.
BASES = {
    "nvcr.io/nvidia/pytorch:25.11-py3": (
        "3.12",
        {
            "torch": ("2.10.0a0+b558c986e8.nv25.11", "torch"),
            "pytorch_triton": ("3.5.0+gitde3506d2", "triton"),
            "transformer_engine": ("2.9.0+70f53666", "transformer_engine"),
        },
    )
}


def arguments():
    return dict(re.findall(r'(?m)^ARG (\w+)="?([^"\n]*)', (ROOT / "Dockerfile").read_text()))


def install_step():
    stage = (ROOT / "Dockerfile").read_text().partition(" AS gpu\n")[2]
    (step,) = re.findall(r"(?m)^RUN (.*)", stage.replace("\\\n", " "))
    return step


def _stand_ins(builds):
    """The content of each file, by its name."""
    files = {}
    for name, (version, package) in builds.items():
        info = f"{name}-{version}.dist-info"
        own = {f"{package}/__init__.py": "# the image's own\n", f"{info}/INSTALLER": "pip\n"}
        own[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files |= own | {f"{info}/RECORD": "".join(f"{path},,\n" for path in (*own, f"{info}/RECORD"))}
    return files


def main(scratch):
    python, builds = BASES[arguments()["GPU_BASE"]]
    assert sys.version.startswith(f"{python}."), sys.version
    venv.create(scratch / "venv", with_pip=True, symlinks=True)
    packages, files = scratch / f"venv/lib/python{python}/site-packages", _stand_ins(builds)
    for name, content in files.items():
        (packages / name).parent.mkdir(exist_ok=True)
        (packages / name).write_text(content)
    project = scratch / "project"  # Building leaves files behind.
    for name in ("mcore_bridge", "deploy"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    settings = os.environ | arguments() | {"PATH": f"{scratch}/venv/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    settings["PIP_NO_COMPILE"] = "0"  # This is how pip spells --no-compile.

    def run(command, works=True):
        done = subprocess.run(command, shell=True, cwd=project, env=settings, capture_output=True, text=True)
        assert (done.returncode == 0) == works, f"{command}\n{done.stdout}{done.stderr}"
        assert works or "(constraint)" in done.stdout + done.stderr, done.stdout + done.stderr
        changed = [
            name for name in files if not (packages / name).exists() or (packages / name).read_text() != files[name]
        ]
        assert not changed, f"`{command}` replaced {changed}"
        print(f"The image's builds stay after: {command}", flush=True)
        return done.stdout

    run(install_step())
    installed = run("pip list --format=freeze").lower().replace("_", "-").split()
    assert set(arguments()["PINS"].split()) <= set(installed), installed
    run("mcore-bridge families")
    for intruder in ("triton", "'torch>=2.11'"):
        run(f"deploy/install-in-image.sh {intruder}", works=False)
    run("pip uninstall --yes mcore-hf-bridge megatron-core peft transformers && pip install .")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
