"""Recognise secrets in text, and put numbered placeholders in their place."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credentials?|token|apikey|authorization|cookie"
    r"|(^|_)(creds|auth|pw|dsn|jwt|bearer|webhook)|_(pass|pwd|pat|sas)|connection_string"
    r"|(api|access|secret|private|auth|account|licen[sc]e|signing|encryption|wandb)_?key)"
    r"(_(id|b64|base64|json|value|url|\d+))?$"
)
# In training code most tokens are a tokenizer's, and most passes are over data.
_HARMLESS_NAME = re.compile(
    r"(^|_)(pad|eos|bos|unk|cls|sep|mask|start|end|special|next|last|first|image|per)_token"
    r"|token_id$|(forward|backward|first|second|single|low|high)_pass$"
)
_NAME = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{2,80})"
    r"""(?=(?P<sign>(?:\\?["'])?\]?(?:: ?str)?[ \t]*(?:==|[=:])[ \t]*|["'], ?(?=["'])|[ \t]+))"""
)
_VALUE = re.compile(
    r"""[bru]?(?P<quote>\\?["'])(?P<quoted>(?:(?!(?P=quote))[^\n])*)"""
    r"""|(?:(?:Bearer|Basic|Token|ApiKey) )?(?P<bare>(?:[^\s"'&,;<>)\]}]|&(?!\w+=))+)"""
)
_NOT_A_VALUE = re.compile(
    r"None|True|False|null|true|false|\d{1,5}|-.*|\$?[({\[].*|\$[A-Z_]+\d?|[\w.]+[(\[].*"
)
_ATTRIBUTE = re.compile(r"(self|cls|args|cfg|config|opts?|settings|os)\.[\w.]+")
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"://([^\s/@:'\"]*:[^\s/'\"]+|[^\s/@:'\"]{12,})@",
        r"\b(?:s3[an]?|oss|gs)://(\w+:[\w/+=]{1,100})@",
        r"(?i)\bauthorization: [\w-]{2,30} ((?=[a-z]*[\d_=.+/-])[\w.~+/=-]{8,})",
        r"(?i)\bcookie: ((?:[\w.-]+=[^\s;'\"]*; ?)+[\w.-]+=[^\s;'\"]*)",
        r"(?:://|url: /)[^\s?'\"]{0,2000}\?([^\s'\"<>)]*=[^\s'\"<>)]*)",
        r"hooks\.slack\.com/\w+/([\w/]+)",
        r"/api/webhooks/([\w/-]+)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z))",
        r"\b(?:Bearer|Basic) ((?=[A-Za-z]*[\d_=.+/-]|[A-Za-z]{16})[\w.~+/=-]{8,})",
        r"\b(?:curl|wget)\b[^\n]{0,500}? (?:-u|--user)[ =]?['\"]?([^\s'\"]+)",
        r"\b(?:sshpass|login)\b[^\n]{0,200}? -p ?['\"]?([^\s'\"]+)",
        r"\bwandb login (?:--\S+ )*(\w{8,})",
        r"\blogin\((?:key=)?['\"]([^'\"\n]+)",
        r"(?<![A-Za-z0-9])((?:hf|api_org)_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}"
        r"|github_pat_\w{20,}|glpat-[\w-]{16,}|sk-[\w-]{20,}|[sr]k_(?:live|test)_\w{16,}"
        r"|xox[a-z]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|LTAI[A-Za-z0-9]{12,}|AIza[\w-]{30,}"
        r"|ya29\.[\w-]{20,}|pypi-[\w-]{40,}|wandb_v1_\w{20,}|dapi[0-9a-f]{32}"
        r"|(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    )
]
_STRING_LITERAL = re.compile(r"""(["'])((?:(?!\1)[^\\\n]|\\.)+)\1""")
# A shorter value, or a short plain word, would be found in text that has nothing to do with it.
_DISTINCTIVE = re.compile(r"(?s).{8,}|(?=.*[A-Za-z])(?=.*[^A-Za-z]).{6,}")


def is_secret_name(name: str) -> bool:
    """Of a variable, an option, an attribute or a header."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    words = re.sub(r"[\W_]+", "_", spaced).strip("_").lower()
    is_key_constant = name.isupper() and words.rpartition("_")[2] == "key"
    return bool(is_key_constant or _SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def string_literals(source: str) -> list[str]:
    return [found[2] for found in _STRING_LITERAL.finditer(source)]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the text itself shows a secret, by its shape or by the name before it."""
    for shape in _SHAPES:
        yield from (found.span(1) for found in shape.finditer(text))
    for named in _NAME.finditer(text):
        name = named["name"]
        # Without a sign between them, only an option names its value.
        is_pair = not named["sign"].isspace() or name.startswith("--")
        found = is_pair and is_secret_name(name) and _VALUE.match(text, named.end("sign"))
        if not found:
            continue
        bare = found["bare"]
        if found["quoted"]:
            yield found.span("quoted")
        elif bare and not (_NOT_A_VALUE.fullmatch(bare) or _ATTRIBUTE.fullmatch(bare)):
            is_variable = bare.replace("_", "").isalpha() and bare.lower() == name.lower()
            yield from () if is_variable else [found.span("bare")]


class Redactor:
    """Learns secrets, and then hides each wherever it occurs.

    Different secrets get different placeholders, so texts that differed still differ, and the
    checks group them as before.
    """

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._numbers: dict[str, int] = {}

    def learn(self, values: Iterable[str]) -> None:
        self._known.update(value for value in values if _DISTINCTIVE.fullmatch(value))

    def learn_from_text(self, text: str) -> None:
        for start, end in _spans(text):
            secret = text[start:end]
            # What follows "token:" in a sentence is often just its next word.
            is_word = secret.isalpha() and secret[1:].islower() and len(secret) < 16
            self.learn([] if is_word else [secret])
            if ":" in secret and text[end : end + 1] == "@":
                self.learn([secret.partition(":")[2]])

    def learn_from_environment(self, environment: Mapping[str, str]) -> None:
        for name, value in environment.items():
            self.learn([value] if is_secret_name(name) else [])
            self.learn_from_text(value)

    def learn_from_arguments(self, words: Sequence[str]) -> None:
        for before, word in zip(["", *words], words, strict=False):
            name, _, value = word.partition("=")
            self.learn([value] if _is_secret_option(name) else [])
            is_option = before.startswith("-") and "=" not in before
            self.learn([word] if is_option and _is_secret_option(before) else [])
            self.learn_from_text(word)

    def placeholder(self, secret: str) -> str:
        return f"<removed-{self._numbers.setdefault(secret, len(self._numbers) + 1)}>"

    def redact(self, text: str) -> str:
        spans = list(_spans(text))
        for secret in (secret for secret in self._known if secret in text):
            spans += [found.span() for found in re.finditer(re.escape(secret), text)]
        merged: list[list[int]] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        parts, position = [], 0
        for start, end in merged:
            secret = text[start:end]
            is_hidden = re.fullmatch(r"<removed-\d+>", secret)
            parts += [text[position:start], secret if is_hidden else self.placeholder(secret)]
            position = end
        return "".join([*parts, text[position:]])


def _is_secret_option(name: str) -> bool:
    return is_secret_name(name) or name.lstrip("-") == "key"
