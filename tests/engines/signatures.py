import inspect


def assert_takes_the_same(ours, theirs):
    """The same names in the same order, and a default wherever the engine has one."""

    def outline(call):
        parameters = inspect.signature(call).parameters.values()
        return [(p.name, p.kind, p.default is p.empty) for p in parameters]

    assert ours is not theirs
    assert outline(ours) == outline(theirs)
