"""The packages as a user gets them: installed outside the checkout, with no network."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from safetensors.numpy import load_file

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


def call(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(source=ROOT, folder="dist"):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, source)
    [wheel] = Path(folder).iterdir()
    return wheel


def git_url():
    """A repository of the sources as they are now, committed or not."""
    repository = Path("repository").absolute()
    call("git", "init", repository)
    git = "git", "--git-dir", repository / ".git", "--work-tree", ROOT, "-C", ROOT
    call(*git, "add", *SOURCES)
    call(*git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All")
    return f"git+{repository.as_uri()}"


def new_venv():
    """Its folder, and that of its packages."""
    folder = Path("venv").absolute()
    venv.create(folder, symlinks=True)
    return folder, Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def install(source):
    """A new venv, which borrows the dependencies. Their own .pth files have no effect in it."""
    folder, packages = new_venv()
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


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_the_client_has_the_full_packages_version_and_bounds():
    full, client = project(ROOT), project(ROOT / "client")
    assert set(client["dependencies"]) < set(full["dependencies"])
    for key in "version", "requires-python", "scripts":
        assert client[key] == full[key]


def test_the_client_builds_alike_from_a_checkout_an_sdist_and_a_git_url():
    build_sdist = "-m", "hatchling", "build", "--target", "sdist", "-d", Path("sdist").absolute()
    call(sys.executable, *build_sdist, cwd=ROOT / "client")
    [sdist] = Path("sdist").iterdir()
    expected = {
        file.relative_to(ROOT / part).as_posix()
        for part in ("client", "core")
        for file in (ROOT / part).glob("trainshed_*/**/*.*")
        if file.suffix != ".pyc"
    }
    for index, source in enumerate([ROOT / "client", sdist, f"{git_url()}#subdirectory=client"]):
        with zipfile.ZipFile(built_wheel(source, f"dist-{index}")) as wheel:
            assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def needed_by(requirements):
    """The distributions of this environment that pip would install for these requirements."""
    found = {}
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            package = distribution(requirement.name)
            found |= {package.name: package} | needed_by(package.requires or [])
    return found


def install_client():
    """A new venv with the client and what it needs, in which no POSIX-only module imports."""
    folder, packages = new_venv()
    pip = sys.executable, "-m", "pip", "--python", folder / "bin" / "python"
    call(*pip, "install", *OFFLINE, built_wheel(ROOT / "client"))
    for package in needed_by(project(ROOT / "client")["dependencies"]).values():
        for file in package.files:
            if file.parts[0] != ".." and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                (packages / file).symlink_to(file.locate())
    (packages / "like-windows.pth").write_text(
        "import sys; sys.modules.update(dict.fromkeys("
        "['fcntl', 'pwd', 'grp', 'resource', 'termios']))"
    )
    return folder / "bin", packages


NETWORK = """
from torch import nn

from sizes import PIXELS


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, 10))
"""
PROGRAM = """
from trainshed_client import Client

with Client() as client:
    job = client.submit("config.json")
    print(*(event.at.iteration for event in client.follow(job, "loss", operation="training")))
    client.download_model(job, "model.safetensors")
"""


def test_the_client_alone_trains_a_folder_of_code_on_a_service(service, monkeypatch):
    commands, packages = install_client()
    assert sum(file.stat().st_size for file in packages.rglob("*") if file.is_file()) < 60e6
    Path("code").mkdir()
    Path("code/network.py").write_text(NETWORK)
    Path("code/sizes.py").write_text("PIXELS = 64")
    config = {
        "code": "code",
        "model": {"type": "python", "factory": "network:build"},
        "data": {"type": "npz", "train": str(ROOT / "examples" / "digits" / "digits.npz")},
        "iterations": 5,
    }
    Path("config.json").write_text(json.dumps(config))

    assert call(commands / "trainshed", "--version").startswith("trainshed-client ")
    for *command, code in [("serve", 1), ("node", "--head", 1), ("run", "config.json", 3)]:
        done = subprocess.run([commands / "trainshed", *command], capture_output=True, text=True)
        assert (done.returncode, done.stderr.count("\n")) == (code, 1), done.stderr
        assert "needs the full package `trainshed`" in done.stderr

    monkeypatch.setenv("TRAINSHED_URL", service.url)
    monkeypatch.setenv("TRAINSHED_TOKEN", service.token)
    assert call(commands / "python", "-c", PROGRAM).split() == ["0", "1", "2", "3", "4"]
    assert load_file("model.safetensors")["1.weight"].shape == (10, 64)
    call(commands / "trainshed", "run", "config.json", "--output", "out")
    assert load_file("out/model.safetensors").keys() == {"1.weight", "1.bias"}
