import asyncio
import itertools
import threading

from trainshed_service.api.dependencies import Api


def test_requests_share_a_query_only_until_it_begins():
    api, calls = Api(backend=None), itertools.count()
    begun, may_end = threading.Event(), threading.Event()

    def query():
        number = next(calls)
        begun.set()
        assert may_end.wait(60)
        return number

    async def ask():
        early = asyncio.gather(api.read_shared("key", query), api.read_shared("key", query))
        assert await asyncio.to_thread(begun.wait, 60)
        late = asyncio.gather(api.read_shared("key", query), api.read_shared("other", query))
        await asyncio.sleep(0)
        may_end.set()
        return await early, sorted(await late)

    assert asyncio.run(ask()) == ([0, 0], [1, 2])
