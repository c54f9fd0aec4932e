"""Python and Go must agree on each entry's arguments, which are passed by position."""

import pytest

from moego._runtime.core import core


def test_an_argument_too_many_is_an_error():
    with pytest.raises(RuntimeError, match="was given 2 arguments, but takes 1"):
        core.Locate(-1, 0)


def test_an_argument_too_few_is_an_error():
    with pytest.raises(RuntimeError, match="was given 0 arguments, but takes more"):
        core.Locate()
