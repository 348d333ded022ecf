"""The worked examples in the docstrings."""

import doctest
import sys

import pytest

import flows
from flows.density import base_densities, lifts, parts, spaces, spec
from tests.bijections.test_examples import show

MODEL = pytest.param(sys.modules[flows.Model.__module__], marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "module", [base_densities, lifts, parts, spaces, spec, MODEL], ids=lambda m: m.__name__
)
def test_examples_print_what_they_say(module):
    result = doctest.testmod(module, extraglobs={"flows": flows, "show": show})
    assert result.attempted and not result.failed
