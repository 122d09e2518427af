import asyncio

from trainshed.device.outbox import MAX_BYTES, Outbox
from trainshed_core.events import LogBatch

FIRST, SECOND = LogBatch(0, 0, ["a"]), LogBatch(1, 0, ["b"])


def test_messages_come_again_until_they_are_acknowledged():
    async def scenario():
        outbox = Outbox()
        outbox.put(FIRST, 1)
        assert await outbox.deliver(0, 0, 0) == [FIRST]
        outbox.put(SECOND, 1)
        assert await outbox.deliver(0, 0, 0) == [FIRST, SECOND]
        assert await outbox.deliver(1, 0, 0) == [SECOND]
        assert await outbox.deliver(2, 0, 0) == []

    asyncio.run(scenario())


def test_a_full_outbox_makes_the_rank_wait_and_drops_nothing():
    async def scenario():
        outbox = Outbox()
        outbox.put(FIRST, MAX_BYTES + 1)
        room = asyncio.create_task(outbox.room())
        assert await outbox.deliver(0, 0, 0) == [FIRST]
        await asyncio.sleep(0)
        assert not room.done()
        await outbox.deliver(1, 0, 0)
        await asyncio.wait_for(room, 10)

    asyncio.run(scenario())
