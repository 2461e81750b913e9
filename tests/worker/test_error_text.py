import traceback

import pytest

from orchestrator.worker.failure_conversion import failure_of

BODIES = [
    "raise ValueError(number)",
    "1 / (number - 1) + {}[number]",
    "error = OSError(number); error.add_note('a note'); raise error",
    "raise ValueError(number) from KeyError(number)",
    "raise ExceptionGroup('both', [ValueError(number), KeyError(number)])",
    "numbr",
    "compile('(' * number, 'given.py', 'exec')",
]


@pytest.mark.parametrize("body", BODIES)
def test_a_repeated_failure_has_the_traceback_that_python_prints(body, tmp_path):
    for name, number in (("one.py", 1), ("one.py", 2), ("other.py", 2)):
        source, names = tmp_path / name, {}
        source.write_text(f"def step(number):\n    {body}\n")
        exec(compile(source.read_text(), source, "exec"), names)
        with pytest.raises(Exception) as caught:
            names["step"](number)
        printed = traceback.format_exception(caught.type, caught.value, caught.tb.tb_next)

        assert failure_of(caught.value).traceback == "".join(printed)
