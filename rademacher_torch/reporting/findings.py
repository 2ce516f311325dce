"""What happened in a run and what to do about it. A finding is raised only beyond its noise."""

import decimal
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from rademacher_torch.results import WITHIN_EXAMPLES, rounded_up

if TYPE_CHECKING:
    from rademacher_torch.reporting.report import Report

QUESTIONS = {
    "promise": "What error is promised?",
    "overlap": "Is the held-out data really unseen?",
    "imbalance": "Is it better than guessing?",
    "shift": "Are training and validation data alike?",
    "overfitting": "Is it overfitting?",
    "underfitting": "Is it underfitting?",
    "noise_fit": "How much noise would this training fit?",
    "memorization": "Can it memorize its data?",
    "layers": "Which layers carry the complexity?",
}

# These decide what is worth saying. None of them enters a number.
_STANDARD_ERRORS = 3.0
_NOTABLE_GAP = 0.02
_MINOR_PART = 0.25  # a part of the loss below this share of the other is not what limits the model
_NOTABLE_SHIFT = 0.05
_IMBALANCE = 1.5  # times an equal share
_NAMED = 3


def of(report: "Report") -> dict[str, str]:
    writers: dict[str, Callable[[Report], str | None]] = {
        "promise": _promise,
        "overlap": _overlap,
        "imbalance": _imbalance,
        "shift": _shift,
        "overfitting": _overfitting,
        "underfitting": _underfitting,
        "noise_fit": _noise_fit,
        "memorization": _memorization,
        "layers": _layers,
    }
    if report.has_diverged:
        return {"promise": _promise(report)}
    sentences = {key: write(report) for key, write in writers.items()}
    return {key: sentence for key, sentence in sentences.items() if sentence is not None}


def _gap(report: "Report") -> tuple[float, float] | None:
    """The measured gap and its standard error."""
    if report.train is None or report.val is None:
        return None
    return report.val.loss - report.train.loss, math.hypot(report.val.stderr, report.train.stderr)


def is_gap_unexplained(report: "Report") -> bool:
    """Whether most of it is. The estimate can fall short of a gap by a part, without any shift."""
    measured = _gap(report)
    if measured is None or report.gap_estimate is None:
        return False
    (gap, gap_stderr), (estimate, estimate_stderr) = measured, report.gap_estimate
    noise = _STANDARD_ERRORS * math.hypot(gap_stderr, estimate_stderr)
    return gap - estimate > max(estimate, noise, _NOTABLE_SHIFT)


def is_overfitting(report: "Report") -> bool:
    """Under a shift the validation set cannot tell, as both the measured and the estimated gap rest on it."""
    measured = _gap(report)
    if measured is None or report.train is None or report.history.shift is not None:
        return False
    gap, stderr = measured
    # A language model's loss stays high, so there the gap is set against what training has gained.
    gained = (report.chance_loss or 1.0) - report.train.loss
    return gap > max(_STANDARD_ERRORS * stderr, _NOTABLE_GAP, _MINOR_PART * min(report.train.loss, gained))


def _promise(report: "Report") -> str:
    best = report.best
    if report.has_diverged:
        sentence = "None: training diverged, and the weights are not finite. Lower the learning rate, or clip."
    elif report.promise is None or report.promise[1].vacuous:
        reasons = (reason for name, reason in report.withheld.items() if name.startswith("certified/"))
        sentence = f"None for these weights. {next(reasons, 'The certificate is vacuous.')}"
    else:
        name, bound = report.promise
        what = "error rate" if name.endswith("_error") else "loss"
        source = "training" if name == "certified/norm_error" else "test" if report.is_test else "validation"
        within = " (averaged within each example)" if what == "error rate" and WITHIN_EXAMPLES in bound.notes else ""
        sentence = (
            f"The {what} on new data is at most {rounded_up(bound.value)}{within}, at {100 * (1 - bound.delta):.6g}% "
            f"confidence, for the weights of step {report.position.step:,}, if that data is drawn like the "
            f"{source} set."
        )
        if what == "loss" and report.max_error is not None:
            in_units = _rounded_up_to_3_digits(report.max_error * math.sqrt(bound.value))
            sentence += (
                f" That is a root-mean-square error of at most {in_units}, where no error counts as more than "
                f"{report.max_error:.3g}."
            )
    is_as_good = best is not None and report.promise is not None and report.promise[1].value <= best.value
    if best is not None and best.checksum != report.checksum and not is_as_good:
        sentence += (
            f" The best of the run is {rounded_up(best.value)}, for the weights of epoch {best.position.epoch} (step "
            f"{best.position.step:,}). To keep those, monitor bound/{best.name} with your checkpointing."
        )
    return sentence


def _rounded_up_to_3_digits(value: float) -> str:
    return f"{decimal.Context(prec=3, rounding=decimal.ROUND_UP).create_decimal_from_float(value):f}"


def _overlap(report: "Report") -> str | None:
    if not report.overlap or report.val is None:
        return None
    held_out, seen = ("test", "training or validation") if report.is_test else ("validation", "training")
    total = report.val.examples + report.val.unlabelled
    return (
        f"No: {report.overlap:,} of the {total:,} {held_out} examples are {seen} examples too, by their content or "
        "their index in the dataset. The certificates count each as an error. Split once, with a fixed seed and "
        "before any oversampling. If equal rows are separate draws in your data, pass rows_recur=True."
    )


def _imbalance(report: "Report") -> str | None:
    baseline = report.baseline_error
    if baseline is None or report.class_count is None:
        return None
    is_imbalanced = 1 - baseline > _IMBALANCE / report.class_count
    if not (is_imbalanced or report.is_test):
        return None
    evidence = []
    if report.promise is not None and report.promise[1].value >= baseline:
        evidence.append(
            f"Always predicting the commonest class has an error rate of {baseline:.3f}, and the promise of "
            f"{rounded_up(report.promise[1].value)} is no better."
        )
    if missed := report.never_predicted:
        more = f" and {len(missed) - _NAMED:,} more" if len(missed) > _NAMED else ""
        evidence.append(f"It never predicts class {', '.join(map(str, missed[:_NAMED]))}{more}.")
    if not evidence:
        return None
    where = ", in report.classes" if report.classes else ""
    remedy = f"Judge it by each class's recall{where}, and give more weight to a class whose recall is low."
    return " ".join([*evidence, remedy])


def _shift(report: "Report") -> str | None:
    shift = report.history.shift
    if shift is None:
        return None
    return (
        f"Probably not: at epoch {shift.epoch} the measured gap was {shift.measured:.3f}, and overfitting explained "
        f"about {shift.explained:.3f} of it. Either the two sets differ, or the initial weights had seen the training "
        "data. Compare their sources, preprocessing and labels: regularisation will not close this gap."
    )


def _overfitting(report: "Report") -> str | None:
    if report.train is None or report.val is None or not is_overfitting(report):
        return None
    since = report.history.gap_since
    evidence = (
        f"the loss is {report.train.loss:.3f} on training examples and {report.val.loss:.3f} on validation examples"
    )
    if report.gap_estimate is not None:
        evidence += f", and its fit of noise predicts a gap of {report.gap_estimate[0]:.3f}"
    is_past_its_best = report.best is not None and report.best.position.step < report.position.step
    remedy = "Stop at the best checkpoint, or add" if is_past_its_best else "To narrow the gap, add"
    return f"Yes{'' if since is None else f', from epoch {since}'}: {evidence}. {remedy} data or regularisation."


def _underfitting(report: "Report") -> str | None:
    measured = _gap(report)
    train = report.train
    if measured is None or train is None or report.chance_loss is None or is_overfitting(report):
        return None
    gap, stderr = measured
    # A classifier can be unsure and still be right, so its error rate decides.
    failing = train.loss if train.error is None else train.error
    chance = report.chance_loss if report.baseline_error is None else report.baseline_error
    noise = _STANDARD_ERRORS * math.sqrt(failing * (1 - failing) / train.examples)
    if failing - noise <= _MINOR_PART * chance or gap + stderr >= _MINOR_PART * train.loss:
        return None
    return (
        f"Yes: the training loss of {train.loss:.3f} is what limits it, while the gap is {gap:.3f}. More data will "
        "not help. Train longer or use a larger model, unless the labels themselves are this noisy."
    )


def _noise_fit(report: "Report") -> str | None:
    noise_fit = report.extras.get("rademacher/noise_fit")
    if noise_fit is None or noise_fit.value <= max(_STANDARD_ERRORS * noise_fit.stderr, _NOTABLE_GAP):
        return None
    return (
        f"By now it would have memorized about {min(noise_fit.value, 1):.0%} of any random labels among its examples. "
        "If yours are noisy, stop earlier or clean them."
    )


def _memorization(report: "Report") -> str | None:
    found = report.memorization
    if found is None:
        return None
    if found.memorized >= found.n:
        return (
            f"Yes: with free weights it fitted random labels on all {found.n:,} training examples. So a low training "
            "loss proves nothing, and the certificate is the number to quote."
        )
    if found.is_settled:
        return (
            f"No: with free weights it fitted only {_percent_down(found.share or 0)} of the random labels on "
            f"{found.size:,} examples, and the search had stopped gaining. A better fit of your labels is not noise."
        )
    known = f"At least {found.memorized:,} of its {found.n:,} examples. " if found.memorized else ""
    known += "The budget ran out before that was settled"
    if found.share is not None and found.share > 0:
        known += f", with {_percent_down(found.share)} of the random labels on {found.size:,} examples fitted"
    call = "functional.rademacher_complexity(ModelClass(model, effort=float('inf')), train_loader)"
    return f"{known}. To settle it, call {call}, where 1 means yes."


def _percent_down(share: float) -> str:
    return f"{math.floor(100 * max(share, 0))}%"


def _layers(report: "Report") -> str | None:
    total = sum(report.by_layer.values())
    if total <= 0 or len(report.by_layer) < 2 or not is_overfitting(report):
        return None
    largest = sorted(report.by_layer, key=report.by_layer.__getitem__, reverse=True)[:_NAMED]
    shares = ", ".join(f"{name} ({report.by_layer[name] / total:.0%})" for name in largest)
    return f"{shares}. Regularise or freeze these first."
