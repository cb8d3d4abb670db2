"""Values for fuzzing the parsers."""

from hypothesis import strategies as st

_AWKWARD = [0, 1, 2, 3, -1, 2**24, 10**9, 10**400, 0.5, 1e-320, 1e300, "auto", "rope", "Infinity"]

JSON = st.recursive(
    st.none() | st.booleans() | st.sampled_from(_AWKWARD) | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)
