"""The host process: `python -m antiphon_engine.voxtral.decode COMMANDS_FD REPORTS_FD LOG_FD`."""

import gc
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator

import orjson

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.decode.decoder import Decoder
from antiphon_engine.voxtral.decode.environment import explain, prepare, require_tested_vllm
from antiphon_engine.voxtral.decode.pace import Pace
from antiphon_engine.voxtral.link import HEARTBEAT_S, Report, VoxtralOptions, take_commands

_READ_BYTES = 1 << 16
_MAX_READS_A_STEP = 32
_RETRY_S = 0.002


class _Server:
    def __init__(self, commands_fd: int, reports_fd: int) -> None:
        self._commands_fd = commands_fd
        self._received = bytearray()
        self._readable = select.poll()
        self._readable.register(commands_fd, select.POLLIN)
        self._reports = os.fdopen(reports_fd, "wb")

    def receive(self, wait_s: float) -> Iterator[tuple[int, int, bytearray]]:
        for _ in range(_MAX_READS_A_STEP):
            if not self._readable.poll(wait_s * 1000):
                break
            self._received += os.read(self._commands_fd, _READ_BYTES)
            wait_s = 0
        return take_commands(self._received)

    def send(self, report: Report) -> None:
        self._reports.write(orjson.dumps(report, option=orjson.OPT_APPEND_NEWLINE))
        self._reports.flush()


def _die_with_server(commands_fd: int) -> None:
    hang_up = select.poll()
    hang_up.register(commands_fd, select.POLLHUP)
    hang_up.poll()
    # The group is this process and any compilers that it has started.
    os.killpg(os.getpid(), signal.SIGKILL)


def _start(server: _Server, log_fd: int) -> Decoder:
    while not (first := next(server.receive(HEARTBEAT_S), None)):
        pass
    settings = VoxtralOptions(**orjson.loads(first[2]))
    prepare()
    require_tested_vllm()
    # These read the environment as they load, and `boot` needs the vLLM that was just checked.
    from antiphon_engine.voxtral.decode import checkpoint

    needs_weights = settings.vllm_args.get("load_format") != "dummy"
    folder = checkpoint.locate(settings.model, needs_weights=needs_weights)
    # The download's progress bars were for the terminal. vLLM's output is for the server's log.
    for fd in (1, 2):
        os.dup2(log_fd, fd)
    from antiphon_engine.voxtral.decode.boot import boot

    decoder, capacity = boot(settings, folder)
    gc.collect()
    gc.freeze()
    server.send({"ready": capacity})
    return decoder


def _serve(server: _Server, decoder: Decoder) -> None:
    stepped, heartbeat_at, pace = False, 0.0, Pace()
    while True:
        if decoder.busy:
            wait_s = 0.0 if stepped else _RETRY_S
        else:
            wait_s = _RETRY_S if decoder.holds_text else HEARTBEAT_S
        for command in server.receive(wait_s):
            decoder.apply(*command)
        stepped = decoder.busy and decoder.step()
        now = time.monotonic()
        report = decoder.report(now)
        if pace.is_strained(now, back_to_back=stepped and not wait_s):
            report["strained"] = True
        if report or now >= heartbeat_at:
            server.send(report)
            heartbeat_at = now + HEARTBEAT_S


def main() -> None:
    commands_fd, reports_fd, log_fd = map(int, sys.argv[1:])
    for fd in (commands_fd, reports_fd, log_fd):
        os.set_inheritable(fd, False)
    # A service manager signals every process at once, and the server still has turns to finish.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_die_with_server, args=(commands_fd,), daemon=True).start()
    server = _Server(commands_fd, reports_fd)
    try:
        decoder = _start(server, log_fd)
    except Exception as error:
        os.write(log_fd, traceback.format_exc().encode())
        server.send({"fault": str(error) if isinstance(error, StartupError) else explain(error)})
        return
    try:
        _serve(server, decoder)
    except Exception:
        traceback.print_exc()


if __name__ == "__main__":
    main()
    # An orderly exit can hang on a broken GPU, and the server waits for this one to restart.
    os._exit(1)
