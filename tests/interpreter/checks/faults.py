"""Plants a mistake in the PTX of the kernels that a test runs."""

import functools

import pytest

from tests.interpreter import ptx

WRONG_ANSWER = (AssertionError, pytest.fail.Exception)


def plant(monkeypatch, change):
    parse = ptx.parse

    @functools.cache
    def parse_changed(text):
        if (faulty := change(text)) == text:
            raise LookupError("the kernel no longer has what this test changes")
        return parse(faulty)

    monkeypatch.setattr(ptx, "parse", parse_changed)
