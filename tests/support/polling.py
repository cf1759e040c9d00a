"""Waits for what sends no event: a gauge, or the state of another process."""

import asyncio

import psutil


async def until(condition, deadline_s):
    """The first true result of the coroutine function `condition`."""
    async with asyncio.timeout(deadline_s):
        while not (result := await condition()):
            await asyncio.sleep(0.02)
    return result


async def until_gone(processes, deadline_s):
    async def gone():
        try:
            return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)
        except psutil.NoSuchProcess:
            return False

    await until(gone, deadline_s)
