"""What is recorded of samples, through the integrations of NumPy and Pillow."""

import numpy
import pytest
from PIL import Image


@pytest.mark.parametrize(
    ("samples", "path", "types", "has_keys"),
    [
        ([(numpy.ones(2), 0), (numpy.ones(3), 1)], "sample[0]", ["ndarray"], False),
        ([{"x": 1}, {"x": None}], "sample['x']", ["None", "int"], False),
        ([{"x": 1}, {"y": 1}], "sample", ["dict"], True),
    ],
)
def test_the_field_in_which_a_batchs_samples_differ(probe, samples, path, types, has_keys):
    (field,) = probe.with_integrations()["loaders.batch_summary"].differing_fields([4, 5], samples)
    assert (field.path, field.types, field.has_keys) == (path, types, has_keys)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: numpy.full(3, n),
        lambda n: numpy.array([{"n": n}], dtype=object),
        lambda n: Image.new("L", (2, 2), n),
        numpy.float32,
    ],
)
def test_a_digest_goes_by_content(probe, make):
    digest = probe.with_integrations()["introspect.values"].digest
    assert digest({"x": make(1)}) == digest({"x": make(1)}) != digest({"x": make(2)})


@pytest.mark.parametrize(
    ("value", "found"),
    [
        (numpy.array([1.0, numpy.nan]), [("NaN", "sample[1]")]),
        (numpy.float32("inf"), [("Inf", "sample[1]")]),
        (numpy.arange(3), []),
        (numpy.array(["nan"]), []),
    ],
)
def test_values_that_are_not_finite(probe, value, found):
    signature = probe.with_integrations()["scan.signature"]
    signer = signature.Signer()
    signer.sign((0, value))
    assert (signer.suspicious, signature.non_finite((0, value))) == (bool(found), found)
