"""Each format, made from the evidence of a rehearsal whose job has markup in its texts."""

import csv
import html.parser
import io
import json
import os
from pathlib import Path

import jsonschema
import pytest
from markdown_it import MarkdownIt

from ddpdoctor.evidence import Crash, Failure
from ddpdoctor.finding import Finding, Fix, Report
from ddpdoctor.report import bad_list, markdown, wording

from .command_line import RELEASED, check, crash, doctor, run_of

SCHEMA = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())
HOSTILE = "<script>alert(1)</script> [a](http://b) ``` | *x* @you {0}"
EVIDENCE = RELEASED / "rehearse.evidence.json"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("<img src=x>.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    assert doctor("report", EVIDENCE, "--json", "saved.json").status == 1
    return json.loads(Path("saved.json").read_text())


def rendered(option, source="saved.json"):
    return doctor("report", source, f"--{option}", "-").stdout


def test_the_report_follows_its_schema(saved):
    jsonschema.validate(saved, SCHEMA)
    assert SCHEMA["properties"].keys() == saved.keys()


def test_a_saved_report_prints_as_it_did_at_first():
    assert doctor("report", "saved.json") == doctor("report", EVIDENCE)


@pytest.mark.parametrize("option", ["json", "markdown", "sarif", "bad-list"])
def test_a_saved_report_renders_as_it_did_at_first(option):
    assert rendered(option) == rendered(option, EVIDENCE) != ""


def test_html_keeps_text_as_text_and_needs_nothing_else():
    page = Page(rendered("html"))
    assert {source[:15] for source in page.sources} == {"data:image/png;"}
    assert {"img", "svg", "rect", "table"} <= page.tags and "script" not in page.tags
    assert HOSTILE in "".join(page.texts) and "rank 1" in page.texts


def test_html_plots_the_use_of_memory_and_the_pace_of_a_scan(saved):
    saved["usage"] = [{"seconds": n, "memory": n << 30, "scanned": 500 * n} for n in range(4)]
    Path("saved.json").write_text(json.dumps(saved))
    page = Page(rendered("html"))
    assert "polyline" in page.tags
    assert {"Memory of the job", "Samples scanned a second", "500", "3 s"} <= set(page.texts)


def test_html_of_evidence_opens_no_file_that_the_evidence_names():
    page = Page(rendered("html", EVIDENCE))
    assert "<img src=x>.png" in "".join(page.texts) and page.sources == []


@pytest.mark.parametrize("option", ["html", "markdown", "sarif"])
def test_control_characters_and_stray_bytes_become_escapes(option):
    text = check(run_of(crash("\x1b[2J caf\udce9 {{ 7 * 7 }}")), f"--{option}", "-").stdout
    assert "x1b" in text and "xe9" in text and "\x1b" not in text and "\udce9" not in text
    assert "{ 7 " in text


def test_markdown_keeps_text_as_text():
    page = MarkdownIt("commonmark").enable("table").render(rendered("markdown"))
    assert not any(tag in page for tag in ("<script", "<a ", "<em>", "<img"))
    assert HOSTILE in html.unescape(page) and "<table>" in page


def test_markdown_leaves_a_name_readable_and_its_underscores_no_emphasis():
    assert markdown._text("train_loader") == "train_loader"
    for text in ("_a_", "__init__", "a_ _b_ c_d", "(_数据_)"):
        assert MarkdownIt().renderInline(markdown._text(text)) == text


def test_sarif_has_the_code_that_a_fix_leads_up_to():
    (run,) = json.loads(rendered("sarif", RELEASED / "shard-0.json"))["runs"]
    assert "dataset = Subset(dataset, keep)" in run["results"][0]["message"]["text"]


def test_sarif(saved):
    (run,) = json.loads(rendered("sarif"))["runs"]
    assert [result["ruleId"] for result in run["results"]] == [
        finding["check"] for finding in saved["findings"]
    ]
    place = run["results"][0]["locations"][0]["physicalLocation"]
    assert place["artifactLocation"] == {"uri": "hostile.py"}
    assert run["invocations"][0]["exitCode"] == 1


def test_the_bad_list_has_a_row_for_each_bad_sample():
    rows = [line.split("\t") for line in rendered("bad-list", RELEASED / "shard-0.json").splitlines()]  # fmt: skip
    assert rows == [
        ["index", "loader", "check", "severity", "files"],
        ["3", "loader", "sample-error", "error", ""],
        ["7", "loader", "sample-error", "error", ""],
        ["11", "loader", "sample-invalid", "error", ""],
    ]


@pytest.mark.parametrize("option", ["json", "sarif", "markdown", "html", "evidence"])
def test_only_a_file_of_the_same_format_is_replaced(option):
    statuses = [check(run_of(crash()), f"--{option}", "out").status for _ in range(2)]
    assert statuses == [1, 1]
    Path("out").write_text("import torch")
    answer = check(run_of(crash()), f"--{option}", "out")
    assert (answer.status, "would overwrite out" in answer.words) == (2, True)
    assert Path("out").read_text() == "import torch"


def scanned(names, **evidence):
    samples = [{"index": n, "files": [name]} for n, name in enumerate(names)]
    found = Finding("error", "bad", None, Fix("Mend."), [], evidence, samples, loader="-images")
    found.check = "sample-error"
    return Report("scan-dataset", "-images", [found], [], [], [], {}, "fail")


def test_the_bad_list_stays_text_and_names_the_same_files():
    names = ["=1+1.jpg", "-a.jpg", "+b.jpg", "@c.jpg", '"d.jpg', "'e.jpg", 'f"g.jpg', "h.jpg"]
    text = bad_list.render(scanned(names)).decode()
    rows = list(csv.DictReader(io.StringIO(text), delimiter="\t"))
    assert [os.path.normpath(row["files"]) for row in rows] == names
    assert not [cell for row in rows for cell in row.values() if cell[0] in "=+-@\"'"]


@pytest.mark.parametrize(
    ("evidence", "is_whole"),
    [({"count": 9}, True), ({"count": 90}, False), ({"unlisted": 1}, False)],
)
def test_a_list_that_was_cut_is_not_said_to_have_them_all(evidence, is_whole):
    (finding,) = scanned("abcdefghi", **evidence).findings
    assert ("them all" in dict(wording.finding_lines(finding))["samples"]) is is_whole


def test_a_sarif_result_without_a_line_still_has_a_location():
    lost = Crash("signal", Failure("SIGSEGV", ""))
    (result,) = json.loads(check(run_of(lost), "--sarif", "-").stdout)["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "train.py"


@pytest.mark.parametrize(
    ("option", "foreign"),
    [
        ("json", '{"schema": 1, "columns": []}'),
        ("json", '{"schema": {"fields": []}, "data": []}'),
        ("sarif", '{"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "runs": []}'),
        ("markdown", "## ddpdoctor notes"),
        ("html", '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta http-equiv>'),
    ],
)
def test_only_our_own_report_is_overwritten(option, foreign):
    Path("theirs").write_text(foreign)
    assert check(run_of(crash()), f"--{option}", "theirs").status == 2
    assert Path("theirs").read_text() == foreign
    assert [check(run_of(crash()), f"--{option}", "ours").status for _ in range(2)] == [1, 1]


def test_an_error_loses_its_colours_and_its_native_stack_and_keeps_its_end():
    stack = "".join(f"frame #{n}: c10::Error + 0x96\n" for n in range(40))
    message = f"\n-----\n\x1b[31mno such key\x1b[0m {'layer.weight ' * 300}use strict\n{stack}"
    answer = check(run_of(crash(message)))
    assert "ValueError: no such key layer.weight" in answer.words and "use strict" in answer.words
    assert "x1b" not in answer.stdout and "frame #" not in answer.stdout
    assert len(answer.stdout) < 2000
