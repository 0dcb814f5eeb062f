"""Saved evidence holds no secrets, and taking them out does not change the diagnosis."""

from pathlib import Path

import pytest

from ddpdoctor import evidence_file
from ddpdoctor.evidence import Culprit, Failure, Global, GlobalsRead, Refusal, StaleState
from ddpdoctor.redaction import Redactor

from .command_line import check, crash, doctor, job_that_gives, recorded, run_of

SECRET = "Zq81kPw0x7Lm"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dumped(evidence, **options):
    return evidence_file.dump(evidence, **options).decode()


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:{}@db/rows",
        "https://{}@example.org/repo.git",
        "https://example.org/a.tar?X-Amz-Signature={}&X-Amz-Expires=60",
        "Max retries exceeded with url: /a.tar?sig={} (Caused by None)",
        "s3://AKIA1:wJal/{}/bPx@bucket/key",
        "Authorization: Bearer {}",
        "Authorization: Vendor {}",
        "Cookie: a=1; sessionid={}",
        "password=$3{}",
        "password=ab&{}",
        "{{'x-api-key': '{}'}}",
        '{{"accessToken": "{}"}}',
        "Namespace(lr=0.1, db_password='{} and more')",
        "export WANDB_API_KEY={}",
        "os.environ['HF_TOKEN'] = '{}'",
        "os.getenv('HF_TOKEN', '{}')",
        "api_key: str = '{}'",
        "  client_secret: {}",
        "Command '['tool', '--token', '{}']' returned 1",
        "train.py --hub-token {} --lr 1",
        "curl -s -u me:{} example.org",
        "wandb login {}",
        "login('{}')",
        "hf_{0}{0}",
        "ghp_{0}{0}",
        "sk-{0}{0}",
        "eyJ{0}.{0}.{0}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_is_known_by_its_shape_or_its_name(text):
    hidden = Redactor().redact(f"before {text.format(SECRET)} after")
    assert SECRET not in hidden and hidden.startswith("before ") and hidden.endswith(" after")


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'labels'",
        "tokenizer.pad_token = '[PAD]'; max_tokens=512000, eos_token_id=128001",
        "from_pretrained(name, token=args.token)",
        "login(token=os.environ[name], password=password)",
        "--token $HF_TOKEN --password ${SECRET}",
        "sorted(rows, key=length)",
        "the token is not valid, see https://example.org/docs/tokens",
        "Basic indexing is not supported",
        "/data/task-0123456789-0123456789-0123/mask-000001.png",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Redactor().redact(text) == text


@pytest.mark.parametrize("unit", ["a1=b", "-eyJ"])
def test_a_long_text_without_spaces_is_searched_in_one_pass(unit):
    """Searching anew from each repetition would take minutes."""
    assert Redactor().redact(f"{unit * 50_000} token={SECRET}").endswith(" token=<removed-1>")


@pytest.mark.parametrize("length", range(170, 196, 5))
def test_a_shortened_message_holds_no_part_of_a_secret(length):
    failure = Failure("OSError", f"{'.' * length} {SECRET} was refused")
    assert failure.short_headline.count(SECRET[:2]) == failure.short_headline.count(SECRET)
    assert len(failure.short_headline) <= 200 and failure.short_headline.startswith("OSError:")


def test_a_secret_that_one_text_gives_away_is_hidden_in_all():
    Path("train.py").write_text(f"connect(password='{SECRET}')\n")
    text = dumped(run_of(crash(f"{SECRET} was refused"), output=f"trying {SECRET}\n"))
    assert SECRET not in text
    assert all(rest in text for rest in ("connect(password=", " was refused", "trying "))


@pytest.mark.parametrize(
    ("name", "value"),
    [("HF_TOKEN", SECRET), ("VENDOR_KEY", SECRET), ("PGPASSWORD", SECRET), ("DATABASE_URL", f"mysql://me:{SECRET}@db")],
)  # fmt: skip
def test_secrets_of_the_environment(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    text = dumped(run_of(crash(f"{SECRET} was refused")))
    assert SECRET not in text and " was refused" in text


@pytest.mark.parametrize(
    "arguments", [["--api-key", SECRET], [f"--password={SECRET}"], [f"db.auth.token={SECRET}"]]
)
def test_secrets_among_the_jobs_arguments(arguments):
    Path("train.py").touch()
    with job_that_gives(run_of(crash(f"{SECRET} was refused"))):
        answer = doctor("check", "--evidence", "-", "train.py", "--", *arguments)
    assert SECRET not in answer.stdout and " was refused" in answer.stdout


def test_output_is_kept_only_as_far_as_a_finding_quotes_it():
    output = f"{SECRET}\n" + "step\n" * 2000 + "last words\n"
    healthy, crashed = dumped(run_of(output=output)), dumped(run_of(crash(), output=output))
    assert '"output": ""' in healthy
    assert "last words" in crashed and SECRET not in crashed


def test_refused_commands_lose_their_arguments():
    commands = [f"aws configure set x {SECRET}", f"curl https://example.org/{SECRET}", "POST to example.org"]  # fmt: skip
    text = dumped(run_of(*(Refusal("upload", command) for command in commands)))
    assert SECRET not in text
    assert all(kept in text for kept in ("aws configure", "curl https://example.org", commands[2]))


def test_values_of_variables_and_their_digests_are_withheld():
    innocent = Global("data", "SETTINGS", 987654321, repr(SECRET), in_launcher=f"{SECRET}!")
    stale = StaleState("loader", "dataset.session_token", repr(SECRET), f"'{SECRET}2'", None)
    text = dumped(run_of(GlobalsRead("trial", 0, [innocent]), stale))
    assert "SETTINGS" in text and "dataset.session_token" in text
    assert SECRET not in text and "987654321" not in text


def test_the_source_of_an_attribute_with_a_secret_name():
    failed = crash()
    culprit = Culprit("dataset.auth", "Signer", "other", "no", attribute="auth")
    culprit.expression, culprit.setup = f"Signer('{SECRET}')", [f"self.auth.add('{SECRET[::-1]}')"]
    failed.culprits = [culprit]
    text = dumped(run_of(failed))
    assert "Signer(" in text and SECRET not in text and SECRET[::-1] not in text


def test_different_secrets_stay_different():
    redactor = Redactor()
    first, second, again = (redactor.redact(f"token={word}") for word in ("abc123", "xyz789", "abc123"))  # fmt: skip
    assert first == again != second


@pytest.mark.parametrize("word", ["forkserver", "collate_fn", "exhausted"])
def test_a_password_that_is_one_of_our_words_changes_no_finding(monkeypatch, word):
    monkeypatch.setenv("DB_PASSWORD", word)
    live = check(recorded("check").evidence, "--json", "-", "--evidence", "saved.json")
    replayed = doctor("report", "saved.json", "--json", "-")
    assert (replayed.status, replayed.checks) == (live.status, ["unpicklable-object"])
    assert replayed.report["loaders"] == live.report["loaders"]
