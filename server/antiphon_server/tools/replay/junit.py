"""The results of a run as JUnit XML, which CI systems read."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from antiphon_server.tools.replay.player import Outcome

# XML 1.0 cannot hold these, not even as references.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class JunitReport:
    def __init__(self) -> None:
        self._suite = Element("testsuite", name="antiphon replay")

    def add(self, outcome: Outcome, account: str) -> None:
        """`account` is what the terminal showed of the run."""
        case = self._add_case(outcome.scenario.path, outcome.line, outcome.duration_s)
        if outcome.failure:
            SubElement(case, "failure", message=_legal(outcome.failure)).text = _legal(account)
        else:
            SubElement(case, "system-out").text = _legal(account)

    def add_error(self, path: Path, line: int, message: str) -> None:
        """For a scenario that could not be run."""
        SubElement(self._add_case(path, line, 0), "error", message=_legal(message))

    def to_xml(self) -> bytes:
        suite = self._suite
        for name, path in (("tests", "*"), ("failures", "*/failure"), ("errors", "*/error")):
            suite.set(name, str(len(suite.findall(path))))
        suite.set("time", f"{sum(float(case.attrib['time']) for case in suite):.3f}")
        root = Element("testsuites")
        root.append(suite)
        indent(root)
        return bytes(tostring(root, "utf-8", xml_declaration=True))

    def _add_case(self, path: Path, line: int, duration_s: float) -> Element:
        names = {"name": path.stem, "classname": str(path.parent), "file": str(path)}
        attributes = {key: _legal(name) for key, name in names.items()}
        return SubElement(
            self._suite, "testcase", attributes, line=str(line), time=f"{duration_s:.3f}"
        )


def _legal(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)
