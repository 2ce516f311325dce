"""`certify`: a certificate on the error rate from the norms of the weights."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, get_args

import numpy as np
import torch
from torch import nn

from rademacher_torch import formulas
from rademacher_torch.arguments import check_delta
from rademacher_torch.certificates import conditions
from rademacher_torch.certificates.chain import Chain
from rademacher_torch.certificates.hidden_state import check_extra_state, unverified_tensors
from rademacher_torch.certificates.network import Margins, Network
from rademacher_torch.certificates.pac_bayes import PacBayesMargin
from rademacher_torch.certificates.rademacher import RademacherMargin
from rademacher_torch.certificates.tracing import COVERAGE, Trace, Tracer
from rademacher_torch.data.examples import Examples
from rademacher_torch.data.reading import Data
from rademacher_torch.data.record import Flags
from rademacher_torch.losses import ZeroOne
from rademacher_torch.results import IID_ASSUMPTIONS, Bound
from rademacher_torch.runtime.adapters import Predict
from rademacher_torch.runtime.copying import unwrap
from rademacher_torch.runtime.random_state import isolated
from rademacher_torch.runtime.replica import ModelReplica
from rademacher_torch.runtime.weights import (
    Weights,
    check_finite_weights,
    listed,
    named_tensors,
    trainable,
    weights_checksum,
)
from rademacher_torch.targets import IGNORED

Method = Literal["best", "rademacher", "pac_bayes"]

EXACT_ARITHMETIC = "On new examples, floating-point rounding in the trained layers changes no prediction."
_TOO_LARGE = "The norms are too large for this many examples. Try certify_rounded or train_and_certify."
_CHUNK_ROWS = 1024
_CHUNK_NUMBERS = 2**23


def certify(
    model: nn.Module,
    data: Data,
    *,
    method: Method = "best",
    start: Weights | None = None,
    start_independent: bool = False,
    delta: float = 0.05,
    predict: Predict | None = None,
    rows_recur: bool = False,
) -> Bound:
    """A limit on the error rate that holds with probability ``1 - delta``, from one pass over the training data.

    It covers linear models, fully connected ReLU networks, and either as a head on frozen features. Other models are
    refused, naming the layer.

    Args:
        model: It is copied, and never changed.
        data: The training examples: a DataLoader, a Dataset or a pair ``(x, y)``.
        method: ``rademacher``, ``pac_bayes`` (linear models and heads only), or ``best`` of those that apply.
        start: The state dict from before training. Frozen features need it, and a linear model may be centred on it.
        start_independent: Your statement that ``start`` was chosen without these examples.
        delta: The probability with which the bound may fail.
        predict: ``predict(model, batch) -> (logits, labels)``, for batches other than ``(x, y)``.
        rows_recur: Your statement that equal rows are separate draws. Otherwise repeats do not count as examples.

    >>> x = torch.tensor([[1.0], [-1.0]]).repeat(500, 1)
    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.ones_(model.weight)
    >>> certify(model, (x, x > 0), rows_recur=True).value < 0.03
    True
    """
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)}, got {method!r}.")
    delta = check_delta(delta)
    with isolated():
        replica = ModelReplica(model, predict).in_full_precision()
        check_finite_weights(replica.model)
        initial = None
        changed: set[str] = set()
        if start is not None:
            initial, changed = conditions.checked_start(model, start, start_independent)
        check_extra_state(unwrap(model), start)
        sample = conditions.CheckedSample.read(
            replica, model, data, conditions.Options(predict, rows_recur), cache=False
        )
        examples = sample.examples
        unverified = unverified_tensors(replica, next(examples[:2].batches()), start)
        trained = changed or _may_be_trained(replica, examples, has_start=start is not None)
        tracer = Tracer(replica, {*trained, *unverified})
        with _naming(unverified):
            first = tracer(*next(examples[:2].counted_batches()))
        network = Network(first.chain)
        _check_covered(replica, first, network, sample.class_dim, method, has_start=start is not None)

        chord = None
        # A start equal to the weights may be a copy taken after training, so it never serves as a centre.
        if initial is not None and changed and not unverified and network.depth == 1:
            centre = Network(_chain_at(initial, replica, tracer, examples))
            first = tracer(*next(examples[:2].counted_batches()))
            if centre.norm > 0:
                chord = float(torch.dist(network.direction(), centre.direction()))
        # Training decides which tensors leave the start, and so where the fixed features end.
        share = 1.0 if start is None else formulas.sequence_share(first.chain.operations)
        if start is not None and not changed:
            share /= 2  # the other half belongs to the centres that weights which have moved may use
        if network.depth > 1:
            method = "rademacher"
        # Repeats may be chance or copies, so the bound must hold with them and without.
        selections = [sample.is_first] if sample.is_first.all() else [sample.is_first, np.ones(len(examples), bool)]
        chunks = [_margins(tracer, sample, is_counted, first.chain, network) for is_counted in selections]
        bounds = [_best_bound(network, each, method, delta * share, chord) for each in chunks]
        bound = max(bounds, key=float)
    of_start = () if start is None else (conditions.INDEPENDENT_START,)
    return replace(
        bound,
        delta=delta,
        n=bounds[0].n,
        assumptions=(*IID_ASSUMPTIONS, *sample.assumptions, *of_start, conditions.COMPLETE_STATE, EXACT_ARITHMETIC),
        notes=(_TOO_LARGE,) if bound.vacuous else (),
        checksum=weights_checksum(model),
    )


@contextmanager
def _naming(unverified: Collection[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not unverified:
            raise
        raise ValueError(
            f"{error} {listed(unverified)} counts as trained, because no state dict holds it. If training did not "
            "change it, add it to start under that name."
        ) from error


def _check_covered(
    replica: ModelReplica, first: Trace, network: Network, class_dim: int | None, method: Method, has_start: bool
) -> None:
    frozen = first.trained & conditions.frozen_names(replica.model)
    if frozen and not has_start:
        raise ValueError(
            f"The outputs depend on frozen weights ({listed(frozen)}). To certify a head on frozen "
            "features pass start, the state dict from before training, and start_independent=True."
        )
    if first.outputs[0].numel() != (1 if class_dim is None else network.classes) or first.outputs.dim() > 2:
        raise ValueError(f"The outputs {tuple(first.outputs.shape)} hold several predictions each. {COVERAGE}")
    if method == "pac_bayes" and network.depth > 1:
        raise ValueError(
            f"method='pac_bayes' covers linear models and heads, and this is a ReLU network of depth "
            f"{network.depth}. Use method='rademacher', or certify_rounded, which is usually tighter."
        )


def _may_be_trained(replica: ModelReplica, examples: Examples, *, has_start: bool) -> set[str]:
    """Without a start, everything. With a start that nothing has left yet, whatever receives a gradient."""
    if not has_start:
        return {name for name, _ in (*replica.model.named_parameters(), *replica.model.named_buffers())}
    outputs, _ = replica(next(examples[:2].batches()))
    weights = trainable(replica.model)
    if not (weights and outputs.requires_grad):
        raise ValueError(
            "Every weight equals the start and none can be trained. Pass the state dict from before training. "
            "If the model has never seen these examples, use holdout_bound."
        )
    outputs.sum().backward()
    return {name for name, weight in weights.items() if weight.grad is not None}


def _chain_at(start: Weights, replica: ModelReplica, tracer: Tracer, examples: Examples) -> Chain:
    tensors = named_tensors(replica.model)
    current = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    conditions.overwrite(tensors, start)
    chain = tracer(*next(examples[:2].counted_batches())).chain
    steps = tuple(replace(step, operand=step.operand.clone()) for step in chain.steps)  # operands are the live weights
    conditions.overwrite(tensors, current)
    return replace(chain, steps=steps)


def _margins(
    tracer: Tracer, sample: conditions.CheckedSample, is_counted: Flags, chain: Chain, network: Network
) -> Iterator[Margins]:
    """The margins of the counted examples with labels, in chunks whose size does not depend on the batch size."""
    chunk_rows = min(_CHUNK_ROWS, _CHUNK_NUMBERS // chain.features.shape[1])
    held: list[Margins] = []
    done = 0
    for batch, count in sample.examples.counted_batches():
        trace = tracer(batch, count)
        if not trace.chain.matches(chain):
            raise ValueError(f"The trained layers compute another function from one batch to the next. {COVERAGE}")
        conditions.check_data_if_not_finite(trace.outputs, batch)
        labels = ZeroOne().labels(trace.outputs, trace.targets, sample.class_dim).flatten().cpu()
        rows = (labels != IGNORED) & torch.from_numpy(is_counted[done : done + count])
        done += count
        if rows.any():
            held.append(network.margins(trace.chain.features[rows], trace.outputs.cpu()[rows], labels[rows]))
        if sum(len(margins.labels) for margins in held) >= chunk_rows:
            yield Margins.join(held)
            held = []
    if held:
        yield Margins.join(held)


def _best_bound(
    network: Network, chunks: Iterator[Margins], method: Method, delta: float, chord: float | None
) -> Bound:
    first = next(chunks, None)
    if first is None:
        raise ValueError(conditions.NO_LABELS)
    theorems: dict[str, RademacherMargin | PacBayesMargin] = {}
    if method != "pac_bayes":
        theorems["Rademacher"] = RademacherMargin(network)
    if method != "rademacher":
        theorems["PAC-Bayes"] = PacBayesMargin(network, first)
    errors = 0
    for margins in itertools.chain([first], chunks):
        errors += int((margins.leads.amin(1) <= 0).sum())
        for theorem in theorems.values():
            theorem.update(margins)
    bounds = {name: theorem.bound(delta / len(theorems), chord) for name, theorem in theorems.items()}
    best = min(bounds.values(), key=float)
    compared = {f"{name} bound": bound.value for name, bound in bounds.items() if len(bounds) > 1}
    return replace(best, details={"training error": errors / best.n, **best.details, **compared})
