"""The edits that fix makes to source code."""

import pytest

from ddpdoctor.repair import lifting, scripts
from ddpdoctor.repair.editing import NoSafePatch, Source


@pytest.mark.parametrize(
    "code",
    [
        "def f():\n\tstep = lambda x: x * late\n\tlate = 2\n",
        "def f(n):\n\tstep = lambda x, n=n: x * n\n",
        "def f():\n\timport json; step = lambda x: json.dumps(x)\n",
    ],
    ids=["bound later", "default", "local import"],
)
def test_a_lambda_that_cannot_be_lifted_safely(code):
    with pytest.raises(NoSafePatch):
        lifting.lift_lambda(Source("train.py", code.encode()), 2, "dataset.step")


def test_tabs_docstrings_and_later_definitions_are_kept():
    code = (
        '"""Doc."""\n\ndef f(k):\n\treturn g(lambda x: x * k)\n\nf("""\n  a""")\ndef g(h): pass\n'
    )
    source = Source("train.py", code.encode())
    lifting.lift_lambda(source, 4, "dataset.step")
    scripts.add_main_guard(source, 6)
    assert source.result().decode() == (
        '"""Doc."""\n\nimport functools\n\n\ndef transform(k, x):\n\treturn x * k\n\n\n'
        "def f(k):\n\treturn g(functools.partial(transform, k))\n\n"
        'if __name__ == "__main__":\n\tf("""\n  a""")\ndef g(h): pass\n'
    )
