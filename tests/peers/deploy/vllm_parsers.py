"""Gives the settings on stdin, as JSON, to vLLM's own parsers. Runs in the vLLM environment."""

import json
import sys
from pathlib import Path

from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from antiphon_engine.voxtral.decode.boot import engine_args
from antiphon_engine.voxtral.messages import VoxtralOptions


def main():
    given = json.load(sys.stdin)
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    kv_bytes = []
    for card in given["cards"]:
        chat = parser.parse_args(card["chat"])
        serve.validate(chat)
        ToolParserManager.get_tool_parser(chat.tool_call_parser)
        options = VoxtralOptions("voxtral", 1024, None, card["voxtral"])
        voxtral = AsyncEngineArgs(**engine_args(options, Path.cwd()))
        kv_bytes.append([voxtral.kv_cache_memory_bytes, chat.kv_cache_memory_bytes])
    unknown = [name for name in given["variables"] if name not in envs.environment_variables]
    print(json.dumps({"kv_bytes": kv_bytes, "unknown_variables": unknown}))


if __name__ == "__main__":
    main()
