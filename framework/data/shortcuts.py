"""Telling whether a shortcut that a class offers still holds for a subclass."""


def offers(instance: object, shortcut: str, *replaced: str) -> bool:
    """Tells whether `instance` has the attribute `shortcut`, which does the work of the methods `replaced`.

    It does not count if a subclass has overridden one of those since: the shortcut would skip the new code.
    """
    for kind in type(instance).__mro__:
        if shortcut in vars(kind):
            return bool(vars(kind)[shortcut])
        if any(name in vars(kind) for name in replaced):
            break
    return False
