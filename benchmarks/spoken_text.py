"""How many realistic replies are said rightly: `python -m benchmarks.spoken_text`."""

import re
import statistics
import time
from pathlib import Path

from antiphon_engine.text.clauses import ClauseSplitter
from antiphon_engine.text.reading.spoken_form import spoken_form


def is_right(said: str, accepted: str) -> bool:
    """Case, spaces and punctuation do not count. A digit or a symbol that is left does."""

    def bare(text: str) -> str:
        return re.sub(r"""[\s.,:;!?'"()-]""", "", text.lower())

    return bool(re.fullmatch(bare(accepted).replace("{", "(?:").replace("}", ")"), bare(said)))


def main() -> None:
    lines = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
    replies = [line.replace("\\n", "\n").split(" => ") for line in lines if " => " in line]
    right, clause_ms = 0, []
    for written, accepted in replies:
        splitter, before, said = ClauseSplitter(), "", ""
        for clause in [c for letter in written for c in splitter.push(letter)] + splitter.flush():
            started_s = time.process_time()
            said += f" {spoken_form(clause, 'en-US', before).text}"
            clause_ms.append(1000 * (time.process_time() - started_s))
            before += clause
        if is_right(said, accepted):
            right += 1
        else:
            print(f"{written!r} was said as{said}")
    print(f"{right} of {len(replies)} replies are right in every word")
    print(f"CPU for a clause: {statistics.median(clause_ms):.2f} ms at the median")


if __name__ == "__main__":
    main()
