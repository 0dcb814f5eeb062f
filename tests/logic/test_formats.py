"""Each format, made from the evidence of a rehearsal whose job has markup in its texts."""

import html.parser
import json
from pathlib import Path

import jsonschema
import pytest
from markdown_it import MarkdownIt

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
