"""Say an audio file as one turn, and save the spoken reply."""

import argparse
from pathlib import Path

from antiphon_server.tools.cli.common import (
    CommandError,
    check_writable,
    positive,
    printable,
    read_speech,
    tell,
    valid_text,
    write_file,
)
from antiphon_server.tools.cli.target import add_target_flags, choose_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="what to say; - for standard input")
    add("-o", "--output", type=Path, required=True, metavar="REPLY.wav", help="the reply's audio")
    add("--instructions", type=valid_text, metavar="TEXT", help="the system prompt")
    add("--voice", type=valid_text, metavar="NAME", help="for a speech back end that has several")
    add("--max-output-tokens", type=positive(int, 1 << 31), metavar="N", help="limit the reply")
    add_target_flags(parser, "antiphon talk question.wav -o reply.wav")


def run(args: argparse.Namespace) -> int:
    choice = choose_target(args)
    check_writable(args.output, args.file)
    if args.output.suffix.lower() not in ("", ".wav") or str(args.output) == "-":
        raise CommandError(f"The reply is saved as a WAV file, so {args.output} must end in .wav.")

    import asyncio

    from antiphon_engine.audio.pcm import decode, to_wav
    from antiphon_server.tools.cli.exchange import RATE_HZ, exchange

    settings = {
        "instructions": args.instructions,
        "max_output_tokens": args.max_output_tokens,
        "audio": {"input": {"turn_detection": None}, "output": {"voice": args.voice}},
    }
    result = asyncio.run(exchange(choice, read_speech(args.file, RATE_HZ).tobytes(), settings))
    write_file(args.output, to_wav(decode(bytes(result.reply_audio), "audio/pcm"), RATE_HZ))
    print(printable(f"You: {result.transcript.strip()}\nReply: {result.reply_text.strip()}"))
    if result.hit_limit:
        tell("antiphon: the reply stopped at the limit on its length.")
    return 0
