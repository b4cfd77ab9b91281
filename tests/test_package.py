"""The package installs, and runs outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_and_runs_elsewhere(tmp_path, way):
    source, target = tmp_path / "source", tmp_path / "target"
    shutil.copytree(ROOT / "simpleio", source / "simpleio", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "README.rst"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        [package] = (source / "dist").glob("*.whl")
        scripts = {path.relative_to(source).as_posix() for path in source.glob("simpleio/**/*.js")}
        assert {"simpleio/py.typed", "simpleio/package.json", *scripts} <= set(
            zipfile.ZipFile(package).namelist()
        )
    elif shutil.which("git"):
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
            run("git", *step, cwd=source)
        package = f"git+{source.as_uri()}"
    else:
        pytest.skip("git is not installed")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, package)
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    elsewhere = {"cwd": tmp_path, "env": {"PYTHONPATH": str(target)}}
    assert str(target) in run(sys.executable, "-c", "import simpleio; print(simpleio.__file__)", **elsewhere)
    assert "cuts:" in run(target / "bin" / "simpleio", "demo", "lines.txt", **elsewhere)
