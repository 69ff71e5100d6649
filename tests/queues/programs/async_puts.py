"""The programs of test_asyncio.py."""

import asyncio

import tensorhop


def put_a_thousand(name):
    async def main():
        queue = tensorhop.Queue.open(name, 60)
        await asyncio.gather(*map(queue.put_async, range(1000)))

    asyncio.run(main())


def put_on_a_full_heap():
    import numpy as np
    import pytest

    async def main():
        queue, big = tensorhop.Queue(1, overflow="drop_oldest"), np.ones(10 << 20, np.uint8)
        queue.put(big)
        kept = [queue.get()]
        asyncio.get_running_loop().call_later(0.05, kept.clear)
        await queue.put_async(big)
        assert not kept
        with pytest.raises(tensorhop.OutOfMemoryError, match="TENSORHOP_BUDGET"):
            await queue.put_async(big)

    asyncio.run(main())
