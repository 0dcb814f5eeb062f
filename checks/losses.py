"""A loss that is NaN or Inf."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.training import Backward, LossNotFinite, MadeBy, SteppedOnNonFinite
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, Severity, check
from ddpdoctor.paths import at

_SAMPLES_SHOWN, _SAMPLES_LISTED = 16, 256
_ROOTS = "Keep its input above 0, as with .clamp_min(1e-12); at 0 the gradient is infinite."
# By the start of an operation's name, in lower case.
_ADVICE = {
    "nll_loss": "Every label of the batch is ignored. Look at truncation and masks, or skip it.",
    "log_softmax": "A whole row is masked. Leave one place open, or mask with finfo(dtype).min.",
    "softmax": "A whole row is masked. Leave one place open, or mask with finfo(dtype).min.",
    "log": "Keep its input above 0, or use the form that takes logits, such as log_softmax.",
    "div": "The divisor can be 0. Clamp it, or add a small number to it.",
    "mean": "It is the mean of nothing. Skip such a batch, or divide the sum by at least 1.",
    "exp": "It overflows. Clamp its input, or stay with logarithms.",
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "std", "var"), _ROOTS),
    **dict.fromkeys(("acos", "asin"), "Clamp its input to within -1 and 1, less a small number."),
}


def _origin_text(origin: MadeBy) -> str:
    where = at(origin.place)
    if origin.how in ("data", "weight"):
        holder = "the data" if origin.how == "data" else "a parameter"
        return f"{origin.value} was in {holder} already, when {origin.operation}{where} read it"
    operation = f"the gradient {origin.operation}" if origin.how == "backward" else origin.operation
    return f"{operation}{where} made {origin.value} in {origin.dtype}, in step {origin.steps + 1}"


def _advice(chain: list[MadeBy]) -> str:
    if chain and chain[0].how == "data":
        return (
            "Clean or drop these samples; `ddpdoctor scan-dataset` finds all that hold NaN or Inf."
        )
    if chain and chain[0].how == "weight":
        return "See how this parameter is initialised or loaded."
    if chain and chain[0].value == "Inf" and chain[0].dtype == "float16":
        return "float16 ends at 65504. Compute this in float32, or use bfloat16."
    names = [origin.operation.lower() for origin in chain]
    known = (text for name in names for start, text in _ADVICE.items() if name.startswith(start))
    return next(known, "Look at that operation's inputs. If they grow, lower the learning rate.")


def _weigh(evidence: Evidence, first: LossNotFinite) -> tuple[Severity, str] | None:
    """None where no harm comes of it: a scaler or the job leaves such steps out."""
    passes = [each for each in evidence.of(Backward) if each.pid == first.pid]
    here = [each for each in passes if each.place == first.place]
    bad = [each for each in here if not each.is_finite]
    stepped = evidence.of(SteppedOnNonFinite)
    ruined = next((each.weight for each in stepped if each.weight), "")
    if len(bad) == len(here) > 1:
        return "error", f"all {len(here)} losses are so, and the job learns nothing"
    if not stepped:
        return None
    if not ruined:
        return "warning", "the step was made, but the weights are still finite"
    # A schedule that follows a counter has jumped with it, to rates that come too early.
    if bad and bad[0].after_jump and not (first.made_by and first.made_by.how == "data"):
        return "warning", f"{ruined} is ruined; but ddpdoctor had moved the job's counter ahead"
    return "error", f"the step was made, and {ruined} is no longer finite"


@check("loss-not-finite")
def loss_not_finite(evidence: Evidence) -> Iterator[Finding]:
    """The loss is NaN or Inf, at every step or at one that is applied. Steps that a gradient scaler
    skips, and masks of -inf, are no fault."""
    found = evidence.of(LossNotFinite)
    # DDP hands one rank's NaN to all.
    found = sorted(found, key=lambda r: (r.steps, not r.made_by or r.made_by.how == "weight"))
    if not found or (weighed := _weigh(evidence, first := found[0])) is None:
        return
    last = first.made_by
    chain = [origin for origin in (last and last.out_of, last) if origin]
    source = chain[0] if chain and chain[0].indexes else first
    loader = next((view.name for view in evidence.loaders if view.facts.key == source.loader), "")
    details = [
        (label, _origin_text(each)) for label, each in zip(("first", "then"), chain, strict=False)
    ]
    if source.indexes:
        more = ", ..." * (len(source.indexes) > _SAMPLES_SHOWN)
        indexes = ", ".join(map(str, source.indexes[:_SAMPLES_SHOWN])) + more
        details.append(("batch", f"samples {indexes}" + (loader and f" of {loader}")))
    on_rank = f" on rank {first.rank}" * (evidence.ranks_run > 1)
    yield Finding(
        weighed[0],
        f"the loss is {first.value} in step {first.steps + 1}{on_rank}",
        next((origin.place for origin in chain if origin.place), first.place),
        Fix(_advice(chain)),
        [*details, ("effect", weighed[1])],
        {
            "step": first.steps + 1,
            "operation": chain[0].operation if chain else None,
            "indexes": source.indexes[:_SAMPLES_LISTED],
        },
        loader=loader,
    )
