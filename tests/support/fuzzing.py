"""Damages valid input at random, for the tests that use the `fuzz` fixture."""

from hypothesis import strategies as st

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["1%", "2GB", "a/b", "\ud800", "s3://", "\0", "http://["]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=4,
)


def damaged(data, original):
    """Returns bytes with up to three ranges replaced, inserted or cut off."""
    content = bytearray(original)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.sampled_from([0, 1, 1, 1, 4, 10**6]))] = data.draw(
            st.binary(max_size=3)
            | st.sampled_from([b'"', b"\n", b"{", b"[", b": ", b"&a ", b"*a", b"!!", b"\r", b","])
        )
    return bytes(content)


def with_another_value(data, value):
    """Returns a JSON value with one part, at any depth, replaced by a random one."""
    if not (value and isinstance(value, dict | list)) or data.draw(st.integers(0, 5)) == 5:
        return data.draw(VALUES)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = with_another_value(data, value[key])
    return copy
