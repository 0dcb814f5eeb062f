"""The edits that fix makes to source code."""

import pytest

from ddpdoctor.repair import lifting, scripts, training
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


def edited(code, edit, *arguments):
    """Lines that begin with + are what the edit is to add, and those with - to take out."""
    before, after = (
        "".join(line[1:] + "\n" for line in code.split("|") if line[0] != other) for other in "+-"
    )
    source = Source("train.py", before.encode())
    edit(source, *arguments)
    return source.result().decode(), after


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (" for x in xs:| \tf(x).backward()| \topt.step()|+\topt.zero_grad()", 3),
        (" a.backward()| if n % 4 == 0:|   scaler.step(opt)|+  opt.zero_grad()", 3),
    ],
)
def test_gradients_are_cleared_once_for_each_step(code, line):
    result, expected = edited(code, training.clear_gradients, line, "opt")
    assert result == expected


def test_a_clearing_that_comes_too_early_is_moved():
    code = " a.backward()|-opt.zero_grad()  # why| opt.step()|+opt.zero_grad()  # why"
    result, expected = edited(code, training.clear_after_step, 3, "opt")
    assert result == expected


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        (" def f():|  net.eval()|  a = net(x)|  b = 1|+ net.train()|  return a", (2, 3, 0)),
        (" def f():|  if ema:|   self.net.eval()|  a = net(x)|+ self.net.train()", (3, 4, 0)),
        (" for n in ns:|  net.eval()|  test(net)|+ net.train()|  train(net)", (2, 3, 4)),
    ],
    ids=["before the return", "after the branch", "before the training"],
)
def test_train_mode_comes_back_after_the_validation(code, lines):
    result, expected = edited(code, training.switch_back, *lines)
    assert result == expected


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        (" def f():|  net.eval()|  return net(x)", (2, 3, 0)),
        (" def f():|  net.eval()", (2, 0, 0)),
        (" a = net.eval()(x)", (1, 1, 0)),
    ],
    ids=["it returns", "it is elsewhere", "no plain call"],
)
def test_a_validation_whose_end_is_unclear_gets_no_patch(code, lines):
    with pytest.raises(NoSafePatch):
        edited(code, training.switch_back, *lines)
