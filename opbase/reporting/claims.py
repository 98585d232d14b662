"""Verdicts for the terminal, for a pull request and for a CI server."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from rich.padding import Padding
from rich.text import Text

from opbase.reporting.display.terminal import console, table
from opbase.reporting.kinds import CLAIMS, JUNIT
from opbase.studies.gates.checks import Checked, distinct
from opbase.studies.gates.claims import Verdict

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}
_WORDS = {"passed": "passed", "failed": "FAILED", "skipped": "skipped"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def tally(checks: Sequence[Checked]) -> str:
    counts = {outcome: sum(check.count(outcome) for check in checks) for outcome in _WORDS}
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)


def print_checked(check: Checked) -> None:
    out = console()
    out.print(Text(check.label, "bold"))
    rows: list[list[str | Text]] = [
        [Text(_WORDS[v.outcome], _STYLES[v.outcome]), v.name, _finding(v), v.limit]
        for v in check.verdicts
    ]
    out.print(Padding(table(["", "check", "value", "limit"], rows), (0, 0, 1, 2), expand=False))


def print_failures(checks: Sequence[Checked]) -> None:
    """Last on the screen, where a CI log ends."""
    out = console()
    for verdict in _failures(checks):
        out.print("FAILED " + str(verdict).replace("\n", "\n  "), style="red", soft_wrap=True)
    out.print(Text(tally(checks), "bold"))


def markdown(checks: Sequence[Checked]) -> str:
    lines = [f"## Claims: {tally(checks)}", ""]
    lines += ["| Result | Workload | Check | Value | Limit | Why |", "|---" * 6 + "|"]
    pairs = [(check, verdict) for check in checks for verdict in check.verdicts]
    for check, v in sorted(pairs, key=lambda pair: pair[1].outcome != "failed"):
        word = "**FAILED**" if v.outcome == "failed" else v.outcome
        cells = map(_markdown_text, (check.label, v.name, v.value, v.limit, v.reason))
        lines.append(f"| {word} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def junit(checks: Sequence[Checked]) -> str:
    root = ElementTree.Element("testsuites", name="opbase claims")
    labels = Counter(check.label for check in checks)
    for check in checks:
        # CI servers show only one of the cases that share a class and a name.
        label = check.label + (f" ({check.path})" if labels[check.label] > 1 else "")
        names = distinct(_NOT_IN_XML.sub("\ufffd", v.name) for v in check.verdicts)
        suite = _element(
            root,
            "testsuite",
            name=label,
            tests=len(check.verdicts),
            failures=check.count("failed"),
            errors=0,
            skipped=check.count("skipped"),
            time=f"{check.seconds:.3f}",
        )
        for v, name in zip(check.verdicts, names, strict=True):
            file, line = v.source
            case = _element(suite, "testcase", classname=label, name=name, file=file, line=line)
            if v.outcome == "failed":
                failure = _element(case, "failure", message=v)
                failure.text = failure.get("message")
            elif v.outcome == "skipped":
                _element(case, "skipped", message=v.reason)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]


RENDERERS = {JUNIT: junit, CLAIMS: markdown}


def _finding(verdict: Verdict) -> str:
    return verdict.reason if verdict.outcome == "skipped" else verdict.value


def _failures(checks: Sequence[Checked]) -> list[Verdict]:
    return [v for check in checks for v in check.verdicts if v.outcome == "failed"]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", " ".join(text.split()))


def _element(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    clean = {key: _NOT_IN_XML.sub("\ufffd", str(value)) for key, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, clean)
