"""A report's numbers by tag, each with its description. No tag is a path prefix of another."""

from typing import TYPE_CHECKING

from rademacher_torch.results import Bound, Scalar

if TYPE_CHECKING:
    from rademacher_torch.reporting.report import Report

BATCH_TAGS = "rademacher/batch/"

LOSS = "a loss between 0 and 1, by default one minus the probability of the true label. It is not your own val_loss"


def of(report: "Report") -> dict[str, Scalar]:
    found = _bounds(report) | _risks(report) | _complexities(report) | report.extras
    for number, other in report.other_loaders.items():
        found |= {f"{tag}_dataloader_idx_{number}": scalar for tag, scalar in of(other).items()}
    return found


def meaning(name: str, bound: Bound) -> str:
    what = "error rate" if name.endswith("_error") and bound.certified else "loss"
    if bound.certified:
        return f"Proven limit on the {what} on new data, at {100 * (1 - bound.delta):.6g}% confidence."
    return (
        "Estimated limit on the loss on new data: the training loss, plus the noise that could be fitted. No theorem."
    )


def _bounds(report: "Report") -> dict[str, Scalar]:
    measured = {name: bound for name, bound in report.bounds.items() if report.is_measured(name)}
    more = "1 means no information. The Text tab says what it means for this run."
    return {f"bound/{name}": Scalar(bound.value, f"{meaning(name, bound)} {more}") for name, bound in measured.items()}


def _risks(report: "Report") -> dict[str, Scalar]:
    held_out = ("test", "test") if report.is_test else ("val", "validation")
    found = {}
    for (tag, words), risk in ((("train", "training"), report.train), (held_out, report.val)):
        if risk is not None:
            found[f"risk/{tag}"] = Scalar(risk.loss, f"On {words} examples, in evaluation mode: {LOSS}.")
        if risk is not None and risk.error is not None:
            found[f"error/{tag}"] = Scalar(risk.error, f"The measured error rate on {words} examples.")
    if report.train is not None and report.val is not None:
        found["risk/gap"] = Scalar(report.val.loss - report.train.loss, "The measured gap: risk/val minus risk/train.")
    if report.gap_estimate is not None:
        description = "The gap that overfitting alone explains. If risk/gap is far above it, the two sets differ."
        found["risk/estimated_gap"] = Scalar(report.gap_estimate[0], description)
    return found


def _complexities(report: "Report") -> dict[str, Scalar]:
    found = {}
    for name, estimate in report.complexities.items():
        found[f"uncertainty/{name}/converged"] = Scalar(
            estimate.converged, "1 if the complexity was measured at this check. If 0, it and its bound are not drawn."
        )
        if estimate.converged:
            description = "The Rademacher complexity: how well random signs were fitted, from 0 (not) to 0.5 (fully)."
            found[f"rademacher/{name}"] = Scalar(estimate.value, description)
            found[f"uncertainty/{name}/stderr"] = Scalar(estimate.stderr, "The standard error of the complexity.")
            found[f"uncertainty/{name}/size"] = Scalar(estimate.size, "The examples in the sample that it describes.")
    for name, values in report.batches.items():
        description = (
            "The complexity on one validation batch after another. Here Step counts batches, over all checks. The "
            "batches are shuffled and of equal size, so the scatter is noise and only the trend matters."
        )
        found[f"{BATCH_TAGS}{name}"] = Scalar(sum(values) / len(values), description)
    return found
