"""For the API's page. It says once that `astart` is the twin of `start`, and lists no such twin."""

from griffe import Extension


class WithoutTwins(Extension):
    def on_class_members(self, *, cls, **_):
        for name in [name for name in cls.members if name.startswith("a") and name[1:] in cls.members]:
            del cls.members[name]
