import asyncio

import pytest

from trainshed.device.servers import ForkServers


def test_the_warm_server_takes_on_scipy_for_metrics_but_never_transformers(tmp_path, monkeypatch):
    (tmp_path / "site/scipy").mkdir(parents=True)
    (tmp_path / "site/scipy/__init__.py").touch()
    (tmp_path / "site/scipy/signal.py").write_text("import os\nos.getenv('READ_BY_SCIPY')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    async def run():
        servers = ForkServers(1, tmp_path / "node")
        warm = servers.warm
        try:
            await warm.ready()
            assert "READ_BY_SCIPY" not in warm.consulted.variables
            servers.expect_metrics()
            cancelled = asyncio.create_task(servers.choose({}, None, None))
            await asyncio.sleep(0)
            cancelled.cancel()
            with pytest.raises(asyncio.CancelledError):
                await cancelled
            assert await servers.choose({"HF_HOME": "/nowhere"}, None, None) is warm
            assert warm.consulted.any_package_of(["scipy"])
            assert not warm.consulted.any_package_of(["huggingface_hub"])
            assert "READ_BY_SCIPY" in warm.consulted.variables
        finally:
            warm.close()

    asyncio.run(run())
