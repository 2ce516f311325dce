"""A report in words: for the console, and as Markdown for TensorBoard."""

import html
import re
import textwrap
from typing import TYPE_CHECKING

from rademacher_torch.reporting import tags
from rademacher_torch.results import Bound, rounded_up

if TYPE_CHECKING:
    from rademacher_torch.reporting.report import Report

_WIDTH = 110
_LEAST_MEANING_WIDTH = 40
_GUIDE = f"Each risk is {tags.LOSS}. Only the tags under bound/certified are theorems: choose checkpoints by those."


def rows(report: "Report") -> list[tuple[str, str, str]]:
    """The tag, value and meaning of each number that matters."""
    found = []
    for name, bound in report.bounds.items():
        if not report.is_measured(name):
            found.append((f"bound/{name}", "none", f"Not measured. {bound.notes[0]}"))
        elif bound.vacuous:
            found.append((f"bound/{name}", rounded_up(bound.value), f"Vacuous. {_why_vacuous(bound)}"))
        else:
            found.append((f"bound/{name}", rounded_up(bound.value), tags.meaning(name, bound)))
    found += [(f"bound/{name}", "none", f"Withheld. {reason}") for name, reason in report.withheld.items()]
    held_out = ("test", "test") if report.is_test else ("val", "validation")
    for (tag, words), risk in ((("train", "training"), report.train), (held_out, report.val)):
        if risk is not None:
            error = "" if risk.error is None else f" Their error rate is {risk.error:.3f}."
            found.append((f"risk/{tag}", f"{risk.loss:.3f}", f"Measured on {risk.examples:,} {words} examples.{error}"))
    for number, other in report.other_loaders.items():
        found += [(f"{tag}_dataloader_idx_{number}", value, meaning) for tag, value, meaning in rows(other)]
    return found


def plain(report: "Report") -> str:
    lines = [f"{'Test' if report.is_test else 'Generalization'} report: {report.task}"]
    for question, answer in report.answers().items():
        lines.append(textwrap.fill(f"{question} {answer}", _WIDTH, subsequent_indent="  ", break_on_hyphens=False))
    table = rows(report)
    tag_width = max(len(tag) for tag, _, _ in table)
    for tag, value, meaning in table:
        lead = f"  {tag:<{tag_width}}  {value:>5}  "
        width = max(_WIDTH, len(lead) + _LEAST_MEANING_WIDTH)
        lines.append(textwrap.fill(meaning, width, initial_indent=lead, subsequent_indent=" " * len(lead)))
    return "\n".join(lines)


def markdown(report: "Report") -> str:
    """A list and no table, so that it fits any width."""
    answers = [f"**{question}** {escaped(answer)}" for question, answer in report.answers().items()]
    numbers = [f"- **{value}** {escaped(tag)}: {escaped(meaning)}" for tag, value, meaning in rows(report)]
    return "\n\n".join([*answers, "\n".join(numbers), escaped(f"Task: {report.task}. {_GUIDE}")])


def escaped(text: str) -> str:
    """Names and error messages must not be read as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]|])", lambda match: f"&#{ord(match[1])};", html.escape(" ".join(text.split()), False))


def _why_vacuous(bound: Bound) -> str:
    if bound.notes and ("refuted" in bound.terms or bound.certified or len(bound.notes) > 1):
        return bound.notes[0]
    term = max(bound.terms, key=bound.terms.__getitem__)
    return f"Its terms add up to 1 or more; the largest is {term} ({bound.terms[term]:.3f})."
