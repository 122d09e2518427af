"""The package as a user gets it: installed outside the checkout, with no network."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests.support.service import wait_until
from trainshed_client.embedded import EmbeddedService
from trainshed_core.home import Home

ROOT = Path(__file__).parents[2]
PACKAGES = ["trainshed", *(f"trainshed_{x}" for x in ("client", "core", "migrations", "service"))]
SOURCES = [
    "client",
    "core",
    "workers",
    "service",
    "migrations",
    "pyproject.toml",
    "README.md",
    ".gitignore",
]
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


@pytest.fixture(autouse=True)
def stranger(tmp_path, monkeypatch):
    """Neither the checkout nor any of the user's settings is in reach."""
    for name in os.environ:
        if name.startswith(("TRAINSHED_", "GIT_")) or name in ("PYTHONPATH", "PIP_CONSTRAINT"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("TRAINSHED_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel():
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", ROOT)
    [wheel] = Path("dist").iterdir()
    return wheel


def git_url():
    """A repository of the sources as they are now, committed or not."""
    repository = Path("repository").absolute()
    call("git", "init", repository)
    git = "git", "--git-dir", repository / ".git", "--work-tree", ROOT, "-C", ROOT
    call(*git, "add", *SOURCES)
    call(*git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All")
    return f"git+{repository.as_uri()}"


def install(source):
    """A new venv, which borrows the dependencies. Their own .pth files have no effect in it."""
    folder = Path("venv").absolute()
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bin" / "python"
    call(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", source)
    for name in PACKAGES:
        found = call(python, "-c", f"import {name}; print({name}.__file__)")
        assert Path(found.strip()).is_relative_to(packages)
    return folder / "bin" / "trainshed"


def check_dashboard(url):
    with httpx.Client(base_url=url, trust_env=False) as http:
        page = http.get("/").raise_for_status().text
        served = {
            path.split("/", 3)[3]: http.get(path).raise_for_status().content
            for path in re.findall(r'"(/assets/[^"]+)"', page)
        }
    assert b"plotly.js" in served.pop("plotly.min.js")[:100]
    static = ROOT / "service" / "trainshed_service" / "dashboard" / "static"
    assert served.keys() == {
        file.relative_to(static).as_posix() for file in static.rglob("*.*") if file.stem != "index"
    }
    assert all(served.values())


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_trains_the_example_and_serves_the_dashboard(source, tmp_path):
    trainshed = install(source())
    shutil.copytree(ROOT / "examples" / "digits", "digits")
    home, log = Home(tmp_path / "home"), Path("log")
    command = [trainshed, "run", "digits/config.yaml", "--output", "out"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as run:
        embedded = EmbeddedService(home)
        try:
            wait_until(lambda: home.url_file.exists() or run.poll() is not None)
            # So that the service stays for the dashboard, however soon the job ends.
            embedded.take(home.url_file.exists, lambda: pytest.fail(log.read_text()))
            check_dashboard(home.url_file.read_text())
            assert run.wait(200) == 0, log.read_text()
        finally:
            run.kill()
            embedded.release()

    job = json.loads(Path("out/job.json").read_text())
    assert job["latest"]["training_validation"]["accuracy"] > 0.9
    assert Path("out/model.safetensors").exists()
