"""This extension leaves async counterparts, such as `astart`, out of the Python reference page."""

from griffe import Extension


class WithoutAsyncCounterparts(Extension):
    def on_class_members(self, *, cls, **_):
        for name in [name for name in cls.members if name.startswith("a") and name[1:] in cls.members]:
            del cls.members[name]
