import os
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from trainshed.device.startup import recording


def test_what_imports_consult_is_known_even_where_it_was_missing(monkeypatch):
    monkeypatch.setenv("READ_LATER", "0")
    with recording() as consulted:
        assert os.environ.copy() == dict(os.environ)
        os.getenv("READ_AT_IMPORT")
        with suppress(ImportError):
            import optional_module.inner  # noqa: F401
        with suppress(PackageNotFoundError):
            version("Optional-Distribution")
    os.getenv("READ_LATER")

    names = ["READ_AT_IMPORT", "READ_LATER", "MKL_CBWR", "LD_PRELOAD", "TQDM_DISABLE", "TORCH_HOME"]
    needing = consulted.variables_among(dict.fromkeys(names, "1"))
    assert list(needing) == ["READ_AT_IMPORT", "MKL_CBWR", "LD_PRELOAD", "TQDM_DISABLE"]
    for name in ("optional_module", "optional_distribution", "msgspec"):
        assert consulted.any_package_of([name])
    assert not consulted.any_package_of(["never_asked_for"])
