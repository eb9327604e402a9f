import dataclasses

import numpy as np
import pytest

from tests.detection.synthetic import SPEC
from trust_jax.errors import InputError


@pytest.mark.parametrize("container", [list, np.array, iter])
def test_class_names_may_come_in_any_ordered_container(container):
    spec = dataclasses.replace(SPEC, class_names=container(SPEC.class_names))
    assert spec == SPEC and hash(spec) == hash(SPEC)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("class_names", "car"),
        ("class_names", ()),
        ("class_names", {0: "car"}),
        ("class_names", {"car", "bus"}),
        ("class_names", None),
        ("num_queries", 0),
        ("num_queries", 300.0),
        ("feature_dim", None),
        ("feature_dim", -1),
        ("score_scale", "moderate"),
    ],
)
def test_a_spec_names_what_is_wrong(field, value):
    with pytest.raises(InputError, match=f"^{field} must be"):
        dataclasses.replace(SPEC, **{field: value})
