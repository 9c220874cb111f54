"""The wheel, unpacked outside the checkout, beside a user's own files."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_file_and_runs_beside_a_users_modules(tmp_path):
    source, site, home = (tmp_path / name for name in ("source", "site", "home"))
    shutil.copytree(ROOT / "lab", source / "lab", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    wanted = {file.relative_to(source).as_posix() for file in (source / "lab").rglob("*") if file.is_file()}
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        wheel.extractall(site)

    home.mkdir()
    for name in ("hooks", "probes", "geometry", "fuzzing", "data", "runs", "stats", "judges", "training", "cluster"):
        (home / f"{name}.py").write_text("raise SystemExit(f'{__file__} was imported')")
    script = "import lab; [getattr(lab, name) for name in lab.__all__]; print(lab.__file__)"
    beside = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", script], cwd=home, env=beside, capture_output=True, text=True)
    assert (done.returncode, Path(done.stdout.strip())) == (0, site / "lab/__init__.py"), done.stderr
