"""A scheduler that hangs is replaced, and one that never starts makes the service unhealthy."""

import asyncio
import sys

from trainshed_service.backend import Changes
from trainshed_service.scheduler import awake, supervisor
from trainshed_service.settings import Settings


def test_a_scheduler_that_stays_silent_is_replaced_and_reported(tmp_path, monkeypatch):
    starts, program = tmp_path / "starts", tmp_path / "hangs"
    program.write_text(f"#!/bin/sh\necho started >> '{starts}'\nexec sleep 600\n")
    program.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(awake, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(supervisor, "START_SECONDS", 0.2)
    monkeypatch.setattr(supervisor, "MAX_FAILED_STARTS", 1)

    async def supervise():
        settings = Settings(home=tmp_path, ray_address=None)
        link = supervisor.Supervisor(settings, "token", "probes/p", Changes())
        assert link.fault is None
        try:
            async with asyncio.timeout(60):
                while not (link.fault and starts.exists()):
                    await asyncio.sleep(0.02)
            return link.fault
        finally:
            await link.stop()

    assert asyncio.run(supervise()) == "the scheduler was silent for 0.2 s"
    assert not (tmp_path / "ray").is_symlink()
