"""Pickling whatever is more than plain containers, for every transport."""


class Call:
    """Pickled, this arrives as the result of a call."""

    def __init__(self, function: object, *args: object) -> None:
        self.reduced = function, args

    def __reduce__(self) -> tuple[object, ...]:
        return self.reduced


def same(obj: object) -> object:
    return obj
