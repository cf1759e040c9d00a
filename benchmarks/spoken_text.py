"""What a voice is given for realistic replies, and how the work grows with the text.

python -m benchmarks.spoken_text replies    # each reply as written and as said, to be read
python -m benchmarks.spoken_text growth     # CPU at the usual size and at ten times that
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import spokenform

from antiphon_engine.kokoro.phonemes import Phonemiser
from antiphon_engine.text.clauses import ClauseSplitter
from antiphon_engine.text.reading.languages import language_of
from antiphon_engine.text.reading.spoken_form import spoken_form
from antiphon_engine.text.reasoning import ReasoningFilter
from antiphon_engine.text.tool_syntax import ToolSyntaxFilter

USUAL_CHARS = 400
# Each is a start, and a part that is repeated.
TEXTS = {
    "prose": ("", "Total 19,99 € for 3 kg at 12:30, ok. "),
    "address": ("www.example.de,", "1,"),
    "digits": ("", "1 "),
    "emoji": ("", "😀"),
    "tags": ("", "<think>a</think>*. "),
}


def clauses_of(text):
    reasoning, syntax, splitter = ReasoningFilter(), ToolSyntaxFilter(["order"]), ClauseSplitter()
    tokens = (text[at : at + 4] for at in range(0, len(text), 4))
    clauses = [c for token in tokens for c in splitter.push(syntax.push(reasoning.push(token)))]
    return (
        clauses + splitter.push(syntax.push(reasoning.flush()) + syntax.flush()) + splitter.flush()
    )


def replies(args):
    clause_ms = []
    lines = args.replies.read_text(encoding="utf-8").splitlines()
    for index, line in enumerate((line for line in lines if not line.startswith("# ")), 1):
        before, said = "", []
        for clause in clauses_of(line.replace("\\n", "\n")):
            started_s = time.process_time()
            said.append(spoken_form(clause, "en-US", before).text)
            clause_ms.append(1000 * (time.process_time() - started_s))
            before += clause
        print(f"{index} {line}\n  {' | '.join(said)}")
    print(f"CPU for a clause: {statistics.median(clause_ms):.2f} ms at the median")


def cpu_ms(text, locale, phonemiser):
    """For the whole text, and for its slowest clause, which is what another caller waits for."""
    started_s, slowest_s = time.thread_time(), 0
    for clause in clauses_of(text):
        clause_started_s = time.thread_time()
        language_of(clause[:200], "en", (), "en", by_caller=False)
        said = spoken_form(clause, locale).text
        if phonemiser:
            phonemiser.phrases(said, locale, 200)
        slowest_s = max(slowest_s, time.thread_time() - clause_started_s)
    return 1000 * (time.thread_time() - started_s), 1000 * slowest_s


def growth(args):
    sys.stdout.reconfigure(line_buffering=True)
    kokoro = Phonemiser({chr(code): code for code in range(32, 0x2000)})
    print("locale, text, ms at the usual size, ms at ten times, ratio, slowest clause in ms")
    for locale in args.locales or [
        "en-US",
        *(x for x in spokenform.supported_languages() if x != "en"),
    ]:
        phonemiser = kokoro if locale in ("en-US", "es", "fr", "hi", "it", "pt") else None
        for name, (start, part) in TEXTS.items():
            usual, large = (start + part * (n * USUAL_CHARS // len(part)) for n in (1, 10))
            usual_ms = min(cpu_ms(usual, locale, phonemiser)[0] for _ in range(2))
            large_ms, slowest_ms = cpu_ms(large, locale, phonemiser)
            ratio = large_ms / usual_ms
            print(
                f"{locale}, {name}, {usual_ms:.1f}, {large_ms:.1f}, {ratio:.1f}, {slowest_ms:.1f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("replies", "growth"))
    parser.add_argument("locales", nargs="*", help="for growth (default: all that have numbers)")
    parser.add_argument("--replies", type=Path, default=Path(__file__).with_suffix(".unseen.txt"))
    args = parser.parse_args()
    {"replies": replies, "growth": growth}[args.mode](args)


if __name__ == "__main__":
    main()
