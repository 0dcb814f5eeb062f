"""Saved reports, the formats made from them, and configuration."""

import html.parser
import json
import subprocess
from pathlib import Path

import jsonschema
import pytest

from .support import DOCTOR
from .test_scan_depth import encoded

SCHEMA = json.loads((Path(__file__).parents[1] / "docs/report.schema.json").read_text())
HOSTILE = "<script>alert(1)</script> [a](http://b) ``` | *x* @you {0}"


@pytest.fixture(scope="module")
def saved(new_job):
    job = new_job()
    job.write("<img src=x>.png", encoded("PNG"))
    result = job.script(f"""
        class Hostile(Numbers):
            def __getitem__(self, i):
                open("<img src=x>.png")
                raise ValueError({HOSTILE!r})

        dist = torch.distributed
        dist.init_process_group("gloo")
        loader = DataLoader(Hostile(), 4, sampler=DistributedSampler(Hostile()))
        healthy = DataLoader(Numbers(), 4, sampler=DistributedSampler(Numbers()))
        next(iter(healthy))
        dist.barrier()
        dist.all_reduce(torch.ones(1 + dist.get_rank()))
    """).rehearse()
    (job.root / "saved.json").write_text(json.dumps(result.report))
    return result


def rendered(saved, option):
    path = saved.job.root / f"out.{option}"
    again = saved.job.run("report", saved.job.root / "saved.json", f"--{option}", path)
    assert (again.report, again.stdout, again.status) == (saved.report, saved.stdout, saved.status)
    return path.read_text()


def test_the_report_follows_its_schema(saved):
    jsonschema.validate(saved.report, SCHEMA)
    assert SCHEMA["properties"].keys() == saved.report.keys()


def test_html_keeps_text_as_text_and_needs_nothing_else(saved):
    tags, texts = [], []

    class Parser(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes).get("src", "data:")[:5]))

        def handle_data(self, data):
            texts.append(data)

    Parser().feed(rendered(saved, "html"))
    assert {source for _, source in tags} == {"data:"}
    assert {"img", "svg", "table"} <= {tag for tag, _ in tags} - {"script"}
    assert "script" not in dict(tags)
    assert HOSTILE in "".join(texts) and "rank 1" in texts


def test_markdown_keeps_text_as_text(saved):
    from markdown_it import MarkdownIt

    page = MarkdownIt("commonmark").enable("table").render(rendered(saved, "markdown"))
    assert not any(tag in page for tag in ("<script", "<a ", "<em>", "<img"))
    assert HOSTILE in html.unescape(page) and "<table>" in page


def test_sarif(saved):
    (run,) = json.loads(rendered(saved, "sarif"))["runs"]
    assert [result["ruleId"] for result in run["results"]] == [f["check"] for f in saved.findings()]
    assert run["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"] == {
        "uri": "train.py"
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is not JSON"), ("[]", "is not a report"), ('{"schema": 99}', "later ddpdoctor"), ('{"schema": 1}', "damaged")],
)  # fmt: skip
def test_a_file_that_is_no_report(job, content, message):
    job.write("saved.json", content)
    result = job.run("report", "saved.json")
    assert (result.status, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("script", "configuration", "ignored"),
    [
        ("(1 /\n 0)  # ddpdoctor: ignore[script-crash]", "", True),
        ("# ddpdoctor: ignore[worker-hang, script-crash]\n1 / 0", "", True),
        ("'# ddpdoctor: ignore[script-crash]' / 0", "", False),
        ("1 / 0", '\ufeff[tool.ddpdoctor]\r\nignore = ["script-crash"]', True),
    ],
)
def test_ignoring(job, script, configuration, ignored):
    job.write("train.py", script)
    job.write("pyproject.toml", configuration.encode())
    result = job.check()
    assert (result.status, "ignored" in result.report["run"]) == (
        (3, True) if ignored else (1, False)
    )


@pytest.mark.parametrize(
    ("configuration", "hint"),
    [('ignore = ["script-crsh"]', "Did you mean script-crash?"), ('fail_on = "warning"', "Did you mean fail-on?"), ("ignore = 3", "must be a list"), ("ignore = [", "not valid TOML")],
)  # fmt: skip
def test_misspelt_configuration(job, configuration, hint):
    job.write("train.py", "")
    job.write("pyproject.toml", f"[tool.ddpdoctor]\n{configuration}")
    result = job.check()
    assert (result.status, hint in result.stderr) == (2, True)


def test_a_misspelt_inline_ignore_gets_a_suggestion(job):
    job.write("train.py", "1 / 0  # ddpdoctor: ignore[script-crsh]")
    assert "Did you mean script-crash?" in " ".join(job.check().stdout.split())


def test_shell_completion(job):
    asking = {
        "_DDPDOCTOR_COMPLETE": "complete_bash",
        "COMP_WORDS": "ddpdoctor explain shm",
        "COMP_CWORD": "2",
    }
    done = subprocess.run(DOCTOR, env={**job.environment, **asking}, capture_output=True, text=True)
    assert done.stdout.split() == ["shm-too-small"]
