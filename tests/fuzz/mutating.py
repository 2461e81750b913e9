"""Damages valid text and bytes."""

import re

TOKENS = [
    *"0 1 9 00 -1 . , : ; - + _ / @ % # * & ! ? = | e E T Z \" ' ` \\ [ ] { } [] {} << --- .5 5. 1e5".split(),  # noqa: SIM905
    *("nan", "inf", "null", "true", "none", "1e400", "1e-400", "1e" + "9" * 20, str(2**31), str(2**63)),
    *(" ", "\t", "\n", "\r", "\r\n", "\0", "\x1a", "\x1f", "\x85", "\xa0", "\u2028", "\ufeff", "\ud800"),
    *(
        "é",
        "\u0130",
        "\u017f",
        "²",
        "\u0663",
        "\uff11",
        "😀",
        "\\u0000",
        "\\ud800",
        "\\U99999999",
        "%00",
        "%ff",
    ),
]
_ENCODINGS = "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"


def mutated(chance, text, words=()):
    """`words` are those of the format."""
    for _ in range(chance.choice([1, 1, 1, 2, 3, 6])):
        start = chance.randint(0, len(text))
        end = start + chance.choice([0, 1, 1, 2, 5, 30])
        if chance.random() < 0.4 and (spans := [each.span() for each in re.finditer(r"\w+", text[:3_000])]):
            start, end = chance.choice(spans)
        other = chance.randint(0, len(text))
        token = chance.choice(words if words and chance.random() < 0.5 else TOKENS)
        piece = chance.choice([token, token, token, "", text[other : other + 12], text[start:end] * 2])
        if chance.random() < 0.01:
            # Long enough that a reader which is quadratic in it counts as hung.
            piece = piece[:4] * chance.choice([40, 5_000, 100_000]) + chance.choice(TOKENS)
        text = text[:start] + piece + (text[end:] if chance.random() < 0.97 else "")
    return text


def damaged(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = chance.randint(0, len(data)), chance.randint(0, len(data))
        match chance.randrange(5):
            case 0 if at < len(data):
                data[at] ^= 1 << chance.randrange(8)
            case 1:
                data[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(1, 3))
            case 2:
                del data[at : at + chance.choice([1, 2, 40, len(data)])]
            case _:
                data[at:at] = data[other : other + chance.choice([1, 8, 300])]
    return bytes(data)


def mangled_file(chance, text, words=()):
    """Mutated as text, in some encoding, and now and then as bytes too."""
    encoding = chance.choice(_ENCODINGS) if chance.random() < 0.2 else "utf-8"
    data = mutated(chance, text, words).encode(encoding, "backslashreplace")
    return damaged(chance, data) if chance.random() < 0.25 else data
