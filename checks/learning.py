"""Training that runs and learns wrongly: its gradients, parameters and modes."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.training import (
    LeftInEvalMode,
    LeftOut,
    LossNotFinite,
    StaleGradients,
    Standstill,
    StoodStill,
    Untrained,
    line_beside,
)
from ddpdoctor.evidence.units import counted
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.paths import place_text

from .common import some

_LISTED = 200
# A GAN's generator may step once for every few steps of its critic.
_LEAST_SHARE_CARRIED = 1 / 3
_BUILD_LAST = "Build the optimizer after the model is complete, from all that is to learn."
_LEFT_OUT: dict[LeftOut, tuple[str, Fix]] = {
    "thawed": (
        "they were frozen when the optimizer was built",
        Fix(
            "Give the optimizer all parameters from the start, as it passes over frozen ones; or "
            "add these when they thaw.",
            'optimizer.add_param_group({"params": thawed.parameters()})',
        ),
    ),
    "added": ("they came into the model after the optimizer was built", Fix(_BUILD_LAST)),
    "forgotten": (
        "they keep their random initial values",
        Fix("Give them to the optimizer; or, if they are to stay, call requires_grad_(False)."),
    ),
    "kept": (
        "they were loaded or are in eval mode, so that is probably meant",
        Fix("Call requires_grad_(False) on them, which saves the time and memory of gradients."),
    ),
}
_STANDSTILL: dict[Standstill, tuple[str, str]] = {
    "no-step": ("no optimizer makes a step", "Call optimizer.step() after the backward pass."),
    "skipped": (
        "the gradient scaler skips every step, as the gradients are NaN or Inf at any scale",
        "Look for a sqrt, log or division at 0. Without the scaler, ddpdoctor names the operation.",
    ),
    "no-gradient": (
        "nothing that the optimizer holds gets a gradient",
        "Give it the parameters of the model that runs, and see that they require gradients.",
    ),
    "zero-rate": ("the learning rate is 0 throughout", "Set the rate, or step its scheduler."),
    "no-effect": (
        "the gradients are 0, or too small to change a weight",
        "Look for a loss that does not depend on the weights, and for weights in 16 bits.",
    ),
}


def _stale(evidence: Evidence) -> Iterator[StaleGradients]:
    """A single such step may follow a warm-up, or a test of the model."""
    latest = {(r.pid, r.optimizer, r.kind): r for r in evidence.of(StaleGradients)}
    for record in latest.values():
        least = record.steps * (_LEAST_SHARE_CARRIED if record.kind == "carried" else 1)
        if record.wrong >= max(2, least):
            yield record


@check("stale-gradients")
def stale_gradients(evidence: Evidence) -> Iterator[Finding]:
    """Gradients that a step has applied are carried into the next, or are cleared between the
    backward pass and the step."""
    for record in _stale(evidence):
        optimizer = record.variable or "optimizer"
        title = "gradients are not cleared, so each step applies the earlier ones again"
        fix = Fix("Clear them after each step.", f"{optimizer}.step()\n{optimizer}.zero_grad()")
        if record.kind == "cleared":
            title = "gradients are cleared before the step, so it learns nothing"
            fix.summary = "Clear them after the step, not between the backward pass and the step."
        elif record.has_others_gradients:
            summary = "Clear them just before this step's own loss: another loss adds to them too."
            fix = Fix(summary, f"{optimizer}.zero_grad()\nloss.backward()\n{optimizer}.step()")
        seen = f"in {record.wrong} of {counted(record.steps, 'step')}, for {some(record.names)}"
        details = [("seen", seen)]
        details += (
            [("backward", place_text(record.backward_place))] if record.backward_place else []
        )
        facts: dict[str, object] = {"kind": record.kind, "names": record.names}
        facts.update(optimizer=record.variable, has_others_gradients=record.has_others_gradients)
        yield Finding("warning", title, record.place, fix, details, facts, cause=str(record.place))


def _left_out(record: Untrained) -> Iterator[Finding]:
    orphans = []
    if record.orphans:
        orphans = [("optimizer", f"holds the earlier {some(record.orphans)}, which nothing uses")]
    for reason, names in record.names.items():
        why, fix = _LEFT_OUT[reason]
        yield Finding(
            "note" if reason == "kept" else "warning",
            f"no optimizer holds {counted(len(names), 'parameter')} for which there are gradients",
            record.place,
            fix,
            [("unchanged", some(names)), ("seen", why), *orphans],
            {"kind": reason, "names": names[:_LISTED]},
            cause=reason,
            weight=len(names),
        )
    if orphans and not record.names:
        title = "the optimizer holds parameters that the model no longer has"
        facts = {"kind": "orphaned", "names": record.orphans[:_LISTED]}
        yield Finding("note", title, record.place, Fix(_BUILD_LAST), orphans, facts)


@check("untrained-parameters")
def untrained_parameters(evidence: Evidence) -> Iterator[Finding]:
    """Parameters get gradients and are in no optimizer, an optimizer holds some that the model no
    longer uses, or the steps change nothing."""
    latest = {record.pid: record for record in evidence.of(Untrained)}
    found = [finding for record in latest.values() for finding in _left_out(record)]
    yield from found
    is_explained = any(finding.severity == "warning" for finding in found)
    is_explained |= any(record.kind == "cleared" for record in _stale(evidence))
    for record in [] if is_explained or evidence.of(LossNotFinite) else evidence.of(StoodStill)[:1]:
        why, advice = _STANDSTILL[record.why]
        done = counted(record.count, "step" if evidence.reached_training else "backward pass")
        yield Finding(
            "warning",
            f"no weight has changed after {done}",
            record.place,
            Fix(advice),
            [("seen", why)],
            {"kind": record.why, "names": []},
        )


@check("trains-in-eval-mode")
def trains_in_eval_mode(evidence: Evidence) -> Iterator[Finding]:
    """After a validation, dropout or batch norm stays in eval mode while the job trains on. Layers
    that are kept in eval mode all along are no fault."""
    for record in evidence.of(LeftInEvalMode):
        details = [("layers", some(record.layers))] if record.layers else []
        details += [("trains at", place_text(place)) for place in record.training[-1:]]
        details.append(("effect", "dropout is off, and batch norm's statistics no longer move"))
        if not record.had_trained:
            details.append(
                ("but", "this optimizer never had them in train mode, so it may be meant")
            )
        yield Finding(
            "warning" if record.had_trained else "note",
            "after a validation, the job trains on in eval mode",
            record.place,
            Fix("Switch back when the validation is over.", "model.train()"),
            details,
            {
                "layers": record.layers,
                "was_all_training": record.was_all_training,
                "validates_to_line": record.validates_to,
                "trains_at_line": line_beside(record.place, record.training),
            },
            cause=str(record.place),
        )
