from contextlib import ExitStack


class Rig(ExitStack):
    """A subclass's `_open` starts servers and processes. If it fails halfway, those that run are ended."""

    def __enter__(self):
        try:
            self._open()
        except BaseException:
            self.close()
            raise
        return self
