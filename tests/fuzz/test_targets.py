"""The fuzz targets, on a fixed set of damaged inputs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS

edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), max_size=4)


@pytest.mark.parametrize("name", TARGETS)
@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(data=st.data(), edits=edits)
def test_damaged_input_is_taken_or_refused(name, data, edits):
    damaged = bytearray(data.draw(st.sampled_from(TARGETS[name].seeds)))
    for where, dropped, added in edits:
        at = int(where * len(damaged))
        damaged[at : at + dropped] = added
    TARGETS[name].run(bytes(damaged))
