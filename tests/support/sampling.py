"""Running a sample of a launch's scenarios in `make test`."""

import re
from typing import NamedTuple

import pytest


class Sample(NamedTuple):
    """Leaves the cases and scenarios whose names match a pattern to `make sweep`."""

    left_out: str

    def cases(self, names, scenario=""):
        """Return the parameters of a test. `scenario` is what comes before each of them in its scenario's name."""
        cases = []
        for name in names:
            marks = [pytest.mark.sweep] if re.search(self.left_out, scenario + name) else []
            cases.append(pytest.param(name, marks=marks))
        return cases

    def scenarios(self, request, names):
        """All of them if a test of the sweep has been selected in the requesting module."""
        tests = (test for test in request.session.items if test.module is request.module)
        if any(test.get_closest_marker("sweep") for test in tests):
            return names
        return [name for name in names if not re.search(self.left_out, name)]


def in_the_sweep(*values):
    """Return parameters of a test that only `make sweep` runs."""
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]
