import code as standard_code
import os
import shutil
import sys
from types import ModuleType

import pytest

from trainshed import usercode
from trainshed.usercode import add_code, call_factory
from trainshed_core.config.base import Python
from trainshed_core.errors import JobError

MAKE = "def make(size=1):\n    return size\n"


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch, tmp_path):
    """A job has a process of its own; here its modules are taken out again."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(usercode._own, "folders", {})
    before = dict(sys.modules)
    yield
    for name in sys.modules.keys() - before.keys():
        if str(tmp_path) in repr(vars(sys.modules[name])):
            del sys.modules[name]
    sys.modules.update(before)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def add(tmp_path):
    def run(files, path="", packing=None):
        path = write(tmp_path / "job", files) / path
        add_code(shutil.make_archive(path, packing, path) if packing else str(path), tmp_path / "c")

    return run


def call(factory, *first, **args):
    return call_factory(Python(type="python", factory=factory, args=args), "model", *first)


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
@pytest.mark.parametrize("top", ["", "project-1.0/"])
def test_a_job_may_have_its_own_workers_and_service(add, packing, top):
    files = {"workers.py": "from service.parts import make", "service/parts.py": MAKE}
    add({top + name: text for name, text in files.items()} | {"__MACOSX/._a.py": ""}, "", packing)
    assert call("workers:make", size=3) == 3


@pytest.mark.parametrize("init", [{}, {"mine/__init__.py": ""}])
def test_a_lone_folder_may_be_a_package(add, init):
    add({"mine/parts.py": MAKE} | init, packing="zip")
    assert call("mine.parts:make", 4) == 4


def test_a_single_file_brings_its_other_names_but_no_neighbour(add, tmp_path):
    folder = write(tmp_path / "job", {"first.py": MAKE, "neighbour.py": MAKE + "\n"})
    os.link(folder / "first.py", folder / "second.py")
    (folder / "third.py").symlink_to(folder / "first.py")
    add({}, "first.py")
    assert [call(f"{name}:make") for name in ("first", "second", "third")] == [1, 1, 1]
    with pytest.raises(JobError, match='no module "neighbour"'):
        call("neighbour:make")


def test_own_modules_win_over_installed_and_imported_ones(add, tmp_path):
    installed = {"parts/__init__.py": "", "datasets/__init__.py": "make = lambda: 'installed'"}
    sys.path.insert(0, str(write(tmp_path / "site", installed)))
    sys.modules["helpers"] = stale = ModuleType("helpers")
    stale.__file__ = str(tmp_path)
    add({"parts/net.py": MAKE, "helpers.py": MAKE, "datasets/rows.csv": ""})
    assert [call("parts.net:make"), call("helpers:make")] == [1, 1]
    assert call("datasets:make") == "installed"


def test_a_factory_may_be_in_a_module_named_like_a_standard_one(add):
    add({"code.py": MAKE}, "code.py")
    assert call("code:make") == 1
    assert sys.modules["code"] is standard_code


def test_importing_an_own_module_named_like_a_needed_one_is_refused(add):
    with pytest.raises(JobError, match=r'net\.py imports "random".*Rename your random\.py'):
        add({"random.py": MAKE, "net.py": "from random import make"})


def test_a_factory_cannot_change_the_config(add):
    add({"net.py": "def make(sizes):\n    return sizes.pop()"})
    component = Python(type="python", factory="net:make", args={"sizes": [1, 2]})
    assert [call_factory(component, "model") for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(
    ("factory", "args", "message"),
    [
        ("nett:make", {}, r'model\.factory: no module "nett".*did you mean "net"'),
        ("parts.hed:make", {}, 'did you mean "head"'),
        ("net.py:make", {}, r'without "\.py"'),
        (".net:make", {}, "not the full name"),
        ("net:mak", {}, 'has no "mak"; did you mean "make"'),
        ("net:__name__", {}, "of type str"),
        ("net:make", {"sise": 1}, r'model\.args.*no argument "sise"; did you mean "size"'),
        ("parts.head:make", {}, "missing a required argument: 'width'"),
        ("needy:make", {}, r"No module named 'not_installed'.*environment\.pip"),
        ("broken:make", {}, r"broken\.py, line 2"),
    ],
)
def test_a_factory_that_cannot_be_called_says_why(add, factory, args, message):
    add(
        {
            "net.py": MAKE,
            "parts/head.py": "def make(width): pass",
            "needy.py": "import not_installed",
            "broken.py": "\ndef make(:",
        }
    )
    with pytest.raises(JobError, match=message):
        call(factory, **args)


def test_code_of_another_kind_is_refused(add):
    with pytest.raises(JobError, match=r"code \(net\.ipynb\).*ends in \.py"):
        add({"net.ipynb": "{}"}, "net.ipynb")


def test_a_relative_pythonpath_lies_in_the_code(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "src")
    files = {"job.py": "from inner import make", "src/inner.py": MAKE}
    add_code(str(write(tmp_path / "project", files)), tmp_path)
    assert call_factory(Python(type="python", factory="job:make"), "model") == 1


def test_a_package_that_is_not_uploaded_keeps_its_name(tmp_path):
    files = {"__init__.py": "", "inner.py": MAKE, "job.py": "from project.inner import make"}
    add_code(str(write(tmp_path / "project", files)), tmp_path)
    assert call_factory(Python(type="python", factory="project.job:make"), "model") == 1
