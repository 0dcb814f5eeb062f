"""A run's records as a file that can be diagnosed anywhere. docs/report.md has the format."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Annotated, Any, TypeVar

import msgspec

from . import __version__, diagnosis, evidence_privacy, origin
from .diagnosis import Policy
from .documents import read_json
from .errors import WrongUse
from .evidence.base import Frame, Record, Value, encode
from .evidence.job import JobEnded, Machine, Part
from .evidence.view import Evidence
from .finding import Check, Report
from .origin import Origin
from .paths import shown
from .redaction import Redactor

T = TypeVar("T")
FORMAT = 1
_FORMAT_KEY, _TYPE_KEY = "evidence_format", "@type"


@dataclass
class Recording:
    command: str
    target: str
    records: list[Record]
    origin: Origin
    # The user's `[tool.ddpdoctor]`. Options belong to each command, and are not kept.
    configuration: Policy = field(default_factory=Policy)
    shard: Annotated[list[int], msgspec.Meta(min_length=2, max_length=2)] | None = None

    @property
    def evidence(self) -> Evidence:
        """A new view each time, since checks note in it what they have explained."""
        return Evidence(self.command, self.target, self.records)

    def diagnose(self, checks: list[Check], policy: Policy | None = None) -> Report:
        """As on the machine that made it. No file is read."""
        with origin.replaying(self.origin):
            report = diagnosis.diagnose(self.evidence, checks, policy or self.configuration)
            for finding in report.findings:
                finding.place = _as_shown(finding.place)
            for loader in report.loaders:
                loader.place = _as_shown(loader.place)
        report.shard, report.names_local_files = self.shard, False
        return report


def _as_shown(place: Frame | None) -> Frame | None:
    """With no more than a saved report has of it, so that the two can be merged."""
    return place and Frame(shown(place.file), place.line, "", place.user)


def dump(
    evidence: Evidence,
    checks: list[Check] | None = None,
    configuration: Policy | None = None,
    shard: list[int] | None = None,
    arguments: Sequence[str] = (),
) -> bytes:
    """Leaves `evidence` as it is. `arguments` are the job's, and are only searched for secrets."""
    records: list[Record] = copy.deepcopy(evidence.records)
    all_checks = checks or diagnosis.load_checks()

    def diagnosed() -> Report | None:
        try:
            fresh = Evidence(evidence.command, evidence.target, copy.deepcopy(records))
            return diagnosis.diagnose(fresh, all_checks, Policy())
        except Exception:
            return None  # evidence on which we fail is what a bug report needs most

    with origin.recording() as source:
        report = diagnosed()
    redactor = Redactor()
    redactor.learn_from_environment(os.environ)
    redactor.learn_from_arguments(arguments)
    redactor.learn_from_text(evidence.end.output)
    evidence_privacy.shorten_output(records, lambda: repr(diagnosed()) == repr(report))
    evidence_privacy.withhold_values(records, report, redactor)
    policy = configuration or Policy()
    target, folder, lines, ignores, records = evidence_privacy.redacted(
        [evidence.target, source.folder, source.lines, source.ignores, records], redactor
    )
    head = {
        _FORMAT_KEY: FORMAT,
        "version": __version__,
        "command": evidence.command,
        "target": target,
        "shard": shard,
        "configuration": {**asdict(policy), "ignore": sorted(policy.ignore)},
        "origin": asdict(Origin(folder, lines, ignores)),
    }
    # One record on each line, so that its owner can read the file before sending it.
    entries = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    body = ",\n".join(encode(record).decode().rstrip() for record in records)
    return f'{{{entries}"records": [\n{body}\n]}}\n'.encode()


def is_evidence(document: Any) -> bool:
    return isinstance(document, dict) and _FORMAT_KEY in document


def load(path: str | os.PathLike[str]) -> Recording:
    return decode(read_json(os.fspath(path)), os.fspath(path))


def decode(document: Any, name: str) -> Recording:
    if not is_evidence(document):
        raise WrongUse(f"{name} is not evidence of ddpdoctor's", "--evidence PATH saves that")
    if document[_FORMAT_KEY] != FORMAT:
        problem = f"{name} has evidence format {document[_FORMAT_KEY]!r}"
        raise WrongUse(problem, "It needs a later ddpdoctor")
    types = {kind.__name__: kind for kind in _subclasses(Value)}
    try:
        recording = _built(Recording, _revived(document, types))
    except LookupError as error:
        problem = f"{name} has a record of the unknown type {error}"
        raise WrongUse(problem, "It needs a later ddpdoctor") from error
    except (msgspec.ValidationError, RecursionError) as error:
        raise WrongUse(f"{name} is damaged: {error}") from error
    parts = [record.records for record in recording.records if isinstance(record, Part)]
    for records, needed in product([recording.records, *parts], (Machine, JobEnded)):
        if not any(isinstance(record, needed) for record in records):
            raise WrongUse(f"{name} is damaged: it has no {needed.__name__} record")
    return recording


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)


def _revived(item: Any, types: dict[str, type]) -> Any:
    """A missing field takes its default, and one that a later release added is passed over."""
    if isinstance(item, list):
        return [_revived(part, types) for part in item]
    if not isinstance(item, dict):
        return item
    fields = {key: _revived(value, types) for key, value in item.items()}
    if _TYPE_KEY not in fields:
        return fields
    kind = types[str(fields[_TYPE_KEY])]
    try:
        return _built(kind, fields)
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"in a {kind.__name__} record: {error}") from error


def _built(kind: type[T], fields: dict[str, Any]) -> T:
    if "records" not in fields:
        return msgspec.convert(fields, kind, strict=False)
    # The decoder takes no subclass for a `Record`, so such a list is checked here.
    records = fields["records"]
    if not isinstance(records, list) or not all(isinstance(item, Record) for item in records):
        raise msgspec.ValidationError("`records` holds something that is not a record")
    value = msgspec.convert({**fields, "records": []}, kind, strict=False)
    vars(value)["records"] = records
    return value
