"""What the library returns: complexity estimates and bounds."""

import math
import textwrap
from dataclasses import asdict, dataclass, field
from decimal import ROUND_CEILING, Decimal
from typing import Any, Literal

Method = Literal["enumerated", "exact", "contraction", "fitted", "linearized", "optimizer"]
Subject = Literal["scores", "labels", "multiclass labels", "loss"]

IID_ASSUMPTIONS: tuple[str, ...] = (
    "The examples are independent and drawn from the distribution on which the model will be used.",
    "No preprocessing was fitted on them.",
    "None is an offline augmented copy of another.",
)
RECUR_BY_NATURE = "Equal rows are separate draws from the distribution, as rows_recur=True states."
WITHIN_EXAMPLES = (
    "This is the share of an example's labels that are wrong, averaged over examples. The rate over all tokens or "
    "pixels differs where examples differ in length."
)


@dataclass(frozen=True)
class Estimate:
    """An empirical Rademacher complexity.

    Attributes:
        value: Mean supremum over the draws of signs, weighted by size over samples.
        stderr: Monte Carlo standard error of ``value``.
        upper: A proven upper limit on the complexity.
        size: Examples in one sample (the largest, if they differ).
        examples: Examples in all samples.
        method: ``enumerated`` (exact suprema, all signs), ``exact`` (exact suprema, drawn signs), ``contraction``
            (a Lipschitz constant times an exact value), ``fitted`` (a lower limit), ``linearized`` or
            ``optimizer`` (what the user's own training fits).
        converged: False if any fit was still improving when it stopped.
        subject: What was correlated with the noise.
        certifiable: The class was fixed in advance, its suprema are exact and the library drew the signs.
        spurious: How many of a certifiable sample's rows are repeats, or have no label.
        is_sorted: The samples differ too much from each other to have been drawn at random.
    """

    value: float
    stderr: float
    upper: float
    size: int
    examples: int
    method: Method
    converged: bool = True
    subject: Subject = "loss"
    certifiable: bool = False
    spurious: int = 0
    is_sorted: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Plain data for ``json.dumps``."""
        return asdict(self) | _finite({"value": self.value, "stderr": self.stderr, "upper": self.upper})

    def __str__(self) -> str:
        value = f"{self.value:.4g} +- {self.stderr:.2g}"
        if self.method == "fitted":
            value = f"between {value} and {self.upper:.4g}"
        state = "" if self.converged else ", not converged"
        return f"complexity of the {self.subject} on {self.size:,} examples: {value} ({self.method}{state})"


class Curve(list[Estimate]):
    """An ``Estimate`` for each sample size, smallest first."""

    def plot(self, ax: Any = None) -> tuple[Any, Any]:
        """Draws on ``ax``, or on new axes. Returns the Matplotlib figure and axes."""
        from rademacher_torch.reporting.figures import plot_curve

        return plot_curve(self, ax)

    def __str__(self) -> str:
        return "\n".join(map(str, self))


@dataclass(frozen=True)
class Memorization:
    """How far the architecture fitted random labels on its ``n`` training examples.

    Attributes:
        memorized: The largest sample of which it fitted 99%.
        share: The share that it fitted of a larger sample, of ``size`` examples, if one was tried.
        is_settled: It memorized all ``n``, or the search converged short of that.
    """

    n: int
    memorized: int
    share: float | None
    size: int | None
    is_settled: bool


@dataclass(frozen=True)
class Scalar:
    """The value of a tag."""

    value: float
    description: str
    stderr: float = 0.0


@dataclass(frozen=True)
class Bound:
    """An upper limit on the expected loss, which holds with probability ``1 - delta`` if it is ``certified``.

    Attributes:
        terms: Named parts whose sum, capped at 1, is ``value``.
        theorem: The statement that was applied.
        delta: The chance that it fails.
        n: The number of examples behind it.
        assumptions: Conditions that code cannot check, left to the user.
        notes: Why the bound is vacuous or no certificate, where it is.
        details: Other numbers behind the terms, such as the radius or the bit count.
        checksum: The ``weights_checksum`` of the model that it is about, where one was given.
        step: The training step after which the model had those weights, where that is known.
    """

    terms: dict[str, float]
    theorem: str
    delta: float
    n: int
    certified: bool
    assumptions: tuple[str, ...] = IID_ASSUMPTIONS
    notes: tuple[str, ...] = ()
    details: dict[str, float] = field(default_factory=dict)
    checksum: str | None = None
    step: int | None = None

    @property
    def value(self) -> float:
        total = sum(self.terms.values())
        return max(total, 0.0) if total < 1 else 1.0  # NaN goes up

    @property
    def vacuous(self) -> bool:
        return self.value >= 1

    def __float__(self) -> float:
        return self.value

    def to_dict(self) -> dict[str, Any]:
        """Plain data for ``json.dumps``. JSON has no infinity, so a term that is not finite becomes None."""
        return {
            "value": self.value,
            "vacuous": self.vacuous,
            "certified": self.certified,
            "theorem": self.theorem,
            "delta": self.delta,
            "n": self.n,
            "step": self.step,
            "checksum": self.checksum,
            "terms": _finite(self.terms),
            "details": _finite(self.details),
            "assumptions": list(self.assumptions),
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        kind = "Certified bound" if self.certified else "Estimated bound (no certificate)"
        value = f"{rounded_up(self.value)}{' (vacuous)' if self.vacuous else ''}"
        head = f"{kind}: {value}, delta = {self.delta:g}, n = {self.n:,}"
        lines = [f"{'+' if i else ' '} {value:.4f}  {name}" for i, (name, value) in enumerate(self.terms.items())]
        lines.append(f"Theorem: {self.theorem}")
        if self.details:
            lines.append("With: " + ", ".join(f"{name} = {value:.6g}" for name, value in self.details.items()))
        if self.checksum is not None:
            lines.append(f"Weights: {self.checksum}{'' if self.step is None else f', at step {self.step}'}")
        lines += [f"Note: {note}" for note in self.notes]
        lines += [f"Assumes: {assumption}" for assumption in self.assumptions]
        wrapped = (textwrap.fill(line, 110, initial_indent="  ", subsequent_indent="      ") for line in lines)
        return "\n".join([head, *wrapped])


def rounded_up(limit: float) -> str:
    """A limit as it is printed everywhere.

    >>> rounded_up(0.1820001), rounded_up(0.182)
    ('0.183', '0.182')
    """
    return str(Decimal(repr(float(limit))).quantize(Decimal("0.001"), ROUND_CEILING))


def _finite(numbers: dict[str, float]) -> dict[str, float | None]:
    return {name: float(value) if math.isfinite(value) else None for name, value in numbers.items()}
