import asyncio
import threading

from trainshed_service.api.dependencies import POLLING_THREADS, Api


def test_requests_share_a_query_only_until_it_begins():
    api, begun, may_end = Api(backend=None), threading.Semaphore(0), threading.Event()

    def query():
        begun.release()
        assert may_end.wait(60)
        return object()

    async def ask():
        running = asyncio.gather(*(api.read_shared(key, query) for key in range(POLLING_THREADS)))
        for _ in range(POLLING_THREADS):
            assert await asyncio.to_thread(begun.acquire, timeout=60)
        waiting = asyncio.gather(*(api.read_shared(key, query) for key in (0, 0, "other")))
        await asyncio.sleep(0)
        may_end.set()
        return (await running)[0], *await waiting

    early, late, joined, other = asyncio.run(ask())
    assert late is joined
    assert len({early, late, other}) == 3
