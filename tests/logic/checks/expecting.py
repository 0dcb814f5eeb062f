"""What the examples of a check assert about a report."""

from ddpdoctor.evidence import Stepped


def text_of(finding):
    """All that a person reads of it."""
    details = [f"{label}: {text}" for label, text in finding.details]
    return "\n".join([finding.title, *details, finding.fix.summary, finding.fix.code])


def indexes_of(finding):
    return [sample["index"] for sample in finding.samples]


def outcomes_of(report):
    """The first loader's matrix, by start method and number of workers."""
    return {
        (cell.start_method, cell.num_workers): cell.outcome for cell in report.loaders[0].matrix
    }


def blocking(report):
    return [(entry.what, entry.why) for entry in report.not_examined if entry.blocking]


class CheckExamples:
    """Subclass this for each check, with tests named `test_finds_...` and `test_passes_...`.

    Every installed check runs on each example, so one that adds a false alarm fails here too.
    """

    check = ""

    def assert_found(self, run, severity, place, *words, beside=()):
        """The report has this finding, and otherwise only one of each check named in `beside`."""
        report = run.diagnose()
        assert not [entry for entry in report.not_examined if entry.what == self.check]
        assert sorted(f.check for f in report.findings) == sorted([self.check, *beside])
        finding = next(f for f in report.findings if f.check == self.check)
        assert (finding.severity, finding.place) == (severity, place)
        for phrase in words:
            assert phrase in text_of(finding)
        if severity == "error":
            assert report.verdict == "fail"
        return finding

    def assert_passes(self, run):
        """There is no finding, and the report shows that all of the run was examined."""
        report = run.diagnose()
        assert [text_of(finding) for finding in report.findings] == []
        assert (report.verdict, blocking(report)) == ("pass", [])
        assert [loader.name for loader in report.loaders] == [b.facts.name for b in run.loaders]
        for loader in report.loaders:
            if run.command == "scan-dataset":
                assert loader.scan["complete"] and loader.scan["scanned"] == loader.length
            else:
                assert {cell.outcome for cell in loader.matrix} == {"ok"}
                assert all(cell.batches for cell in loader.matrix)
        lines = dict(report.run)
        if run.command == "rehearse":
            steps = max(record.count for record in run.evidence().of(Stepped))
            assert lines["trained"].startswith(f"{steps} step")
        elif run.command == "env":
            assert "torch" in lines
        elif run.command == "attach":
            assert lines["job"].startswith("is busy, not hanging")
        else:
            assert report.loaders or "devices" in lines
        return report

    def assert_left_unexamined(self, run, why):
        """A failure that ddpdoctor caused is no finding, and no all-clear either."""
        report = run.diagnose()
        assert [text_of(finding) for finding in report.findings] == []
        assert report.verdict == "incomplete"
        assert any(why in reason for _, reason in blocking(report))
        return report
