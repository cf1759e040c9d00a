"""A proxy that serves a loopback server under a path prefix, and whose network can fail."""

import asyncio
import contextlib

_PREFIX = "/voice/"


class Proxy:
    def __init__(self, upstream_port):
        self.url = None
        self.upstream_port = upstream_port
        self.flowing = asyncio.Event()
        """While it is clear, everything is held up and nothing is lost."""
        self.flowing.set()
        self._writers = set()
        self._dead = set()

    def go_silent(self):
        """Open connections lose all that they carry, and nothing tells either side."""
        self._dead |= self._writers

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    def go_down(self):
        """Cuts what is open, and holds up new connections until `flowing` is set."""
        self.flowing.clear()
        self.cut()

    async def relay(self, reader, writer):
        up_reader, up_writer = await asyncio.open_connection("127.0.0.1", self.upstream_port)
        self._writers |= {writer, up_writer}
        await asyncio.gather(self._pump(reader, up_writer), self._pump(up_reader, writer))

    async def _pump(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if data.startswith((b"GET /", b"POST /")):
                    method, path = data.split(b" ", 1)
                    if not path.startswith(_PREFIX.encode()):
                        return
                    data = method + b" /" + path.removeprefix(_PREFIX.encode())
                await self.flowing.wait()
                if writer not in self._dead:
                    writer.write(data)
                    await writer.drain()


@contextlib.asynccontextmanager
async def proxying(server):
    proxy = Proxy(server.port)
    async with await asyncio.start_server(proxy.relay, "127.0.0.1", 0) as listener:
        proxy.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}{_PREFIX}"
        try:
            yield proxy
        finally:
            proxy.flowing.set()
            proxy.cut()
