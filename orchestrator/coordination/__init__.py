"""Facts, markers and decisions as users call them: the same from an application and from a step."""
