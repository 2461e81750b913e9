"""This module finds passwords, tokens and quoted user data in an error's text, and replaces them with `***`.

There are four kinds of rule, which `without_credentials` applies in this order:

1. fixed patterns, for keys of a known form and for values that libraries quote in their errors;
2. the `input` fields in pydantic's lists of errors;
3. the password and the secret query parameters of a URL;
4. any value that follows a secret's name, as in `password=...` or `Authorization: ...`.

The text may be hostile, so every rule takes linear time. Each repetition in a pattern is possessive or
bounded, and a scan that has no bound never reads the same text twice.
"""

import re
from collections.abc import Callable
from urllib.parse import unquote

MASK = "***"

_KINDS_OF_KEY = (
    "api access account admin app application auth client consumer developer encryption functions licence "
    "license master private secret service session signing subscription"
)
# A "next token" or a "page token" is a position in a listing, and "max tokens" is a length. None is secret.
_KINDS_OF_PLAIN_TOKEN = "next page continuation max"
# Apart from these kinds, any header of the form `X-Vendor-Key` is a credential.
_KINDS_OF_PLAIN_KEY = "idempotency cache partition routing sort request"
_WORDS = "|".join(
    [
        r"pass(?:word|wd|phrase)|pwd|secret|credentials?|signature|authorization|cookies?|session[_-]?id",
        r"auth(?<![a-z]auth)|pass(?<=[_-]pass)",
        "token" + "".join(f"(?<!{kind}token)(?<!{kind}[_-]token)" for kind in _KINDS_OF_PLAIN_TOKEN.split()),
        r"x(?<![\w-]x)-(?:[a-z0-9]{1,20}+-){0,4}key"
        + "".join(f"(?<!{kind}-key)" for kind in _KINDS_OF_PLAIN_KEY.split()),
        *(f"{kind}[_-]?key" for kind in _KINDS_OF_KEY.split()),
    ]
)
_SECRET_NAME = re.compile(rf"(?:{_WORDS})$", re.I)
# As a query parameter's whole name, these are credentials too. Elsewhere they are ordinary words.
_SECRET_IN_QUERY = re.compile(
    r"(?:^|[.\[])(?:key|sig|pass|pw|jwt|sid|appid|session|ticket|(?:(?:auth\w*|access|device)[_-]?)?code)$",
    re.I,
)
# Such a word is an error's code, as in `("invalid_token", "expired")`, and not a header's name.
_ERROR_CODE = re.compile(r"(?:invalid|expired|missing|bad|wrong|unknown|revoked|no)[_-]", re.I)
# Matches the start of an id in this package's own messages. In `Run 'reset-password:4711'`, 4711 is no
# secret.
_IN_ID = re.compile(
    r"""\b(?:(?:run|id|fact|marker|decision|vote|auction|escalation|step|task|saga|queue|schedule|signal"""
    r"""|stream|checkpoint|child|named) \\?["'][^"'\n]*+|run[ :][^\s"']*+)\Z""",
    re.I,
)
_WORDS_AND_NUMBERS = re.compile(r"(?:(?:[a-z]{1,15}+|[0-9]{1,8}+)(?:[_-]|$))++")
_NUMBER = re.compile(r"-?[0-9][0-9.]*+(?=[ \t]*+(?:[,}]|\\n|(?m:$)))")
_SENTENCES = re.compile(r"""\[\s*+(?:\]|\\*+["'][A-Z][a-z]*+ [a-z]++[ .])""")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_RANDOM = re.compile(r"(?=.*[0-9])(?=.*[a-z])[\w+/=-]{24,}", re.I | re.A)
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{0,15}[.:!?]?|[A-Z]{1,10}|\W{1,3}|[0-9]{1,3}\.?")

# Matches what follows `://` in a URL, up to the next URL.
_AUTHORITY = re.compile(r""":\\?/\\?/((?:(?!:\\?/\\?/)[^\s"<>])*+)""")
_PORT = re.compile(r":[0-9]++[/?#,'\\]")
_AFTER_HOST = re.compile(r"@[^@/?#]*+[/?#]")

_PARAMETER = re.compile(r"(?:[?&#;]|\\u0026)([\w.%\[\]-]{1,100}+)=")
_PARAMETER_VALUE = re.compile(r"""[^\s&#"'<>\\]*+""")
_ONE_VALUE = re.compile(r"""[^\s?&#;"'<>\\]{0,2000}+""")
_NESTED = re.compile(rf"://[^/:@]*+:[^/@]*+@|(?:{_WORDS}|[?&]key)=", re.I)

_NAMED = re.compile(
    rf"(?P<name>{_WORDS})"
    r"""(?P<closed>\\*+["'])?+(?P<link>[ \t]*+(?:=>|=(?!=)|:|,)[ \t]*+|[ ])"""
)
_NAME_BEFORE = re.compile(r"""(?:\(b?\\?["']|(?<![\w-]))[\w-]*+\Z""")
_SCHEME = re.compile(r"(?:basic|bearer|token|bot|negotiate|ntlm|api-?key|key|ssws) ++", re.I)
_WHOLE_HEADER = re.compile(r"cookie: *+[\w.-]{1,100}+=|authorization: *+(?:digest|oauth|aws4\S{0,20}) ", re.I)
_HEADER_LINE = re.compile(r"(?:[^\r\n\\]|\\(?![rn]))*+")

# The `input` in pydantic's `errors()`, which is also the body of FastAPI's 422.
_LISTED_INPUT = re.compile(r"""["'], ?\\*+["']input\\*+["']: ?""")
_OPENING = re.compile(r"""\[?b?(\\*+["'])""")
_QUOTES = re.compile(r"""(?<!\\)\\*+["']|\n""")
_BARE = re.compile(r"""[^\s"'\\]*+""")
_SCALAR = re.compile(r"[^\s,}]*+")
_TOKENS = re.compile(r"""[\[({\])}\n]|(?<!\\)\\*+["']""")

_KEY_PREFIXES = "orc_ sk_live_ sk_test_ rk_live_ ghp_ gho_ ghs_ github_pat_ glpat- xoxb- xoxp- AIza"
# Pairs of a clue and a pattern. The pattern is tried only if the text contains the clue. The pattern's first
# group is kept, and the rest of its match is masked.
_QUOTED = [
    (clue, re.compile(pattern))
    for clue, pattern in (
        # pydantic shortens an input to about 50 characters, among which there may be line breaks.
        ("input_value=", r"(input_value=)(?:(?s:.{0,52})(?=, input_type=)|.*?(?=, input_type=|(?m:$)))"),
        ("Input tag '", r"(Input tag ').{0,200}?(?=' found using)"),
        # SQLAlchemy's parameters, and PostgreSQL's copies of them.
        ("[parameters: ", r"(\[parameters: )(?:[^\n\]]|\](?![\"']?(?m:$)|\\n\(Background))*+"),
        ("Failing row", r"(Failing row contains \()(?:[^)]|\)(?!\.(?:(?m:$)|\\n|[\"'])))*+"),
        (")=(", r"(Key \([^\n=]{1,200}\)=\()(?:[^\n)]|\)(?! already| is | conflicts))*+"),
        ("invalid input", r'(invalid input (?:syntax for type|value for enum) [\w ]{1,64}: \\?")[^\n"\\]*+'),
        ("parameter $", r"(parameter \$[0-9]{1,5} = ).++"),
        # A URL parser may mistake part of a password for a port or a host, and quote it.
        *(
            (phrase, rf"((?:{phrase}|for int\(\) with base 10:) \\?['\"])[^\s'\"\\]*+")
            for phrase in ("nonnumeric port:", "Invalid port:", "Port could not be cast to integer value as")
        ),
        *(
            (phrase, rf'({phrase} \\?")[^\n"\\]*+')
            for phrase in ("percent-encoded token:", "percent-encoded value:", "unexpected spaces found in")
        ),
        ("resolve host", r"(resolve host ')[^\s'@]*+(?=@)"),
        # An HTTP client quotes a header that it refuses, usually for the line break after a key read from a
        # file.
        ("header value", r"(header value:? b?\\?['\"])[^\n'\"]*+"),
        ("Header part", r"(Header part \()[^\n]{0,2000}?(?=\) from )"),
        ("earer ", r"(\b[Bb]earer )(?!realm=|error=|[A-Za-z][a-z]{0,15}(?![\w~+/=-]|\.\w))[\w.~+/=-]{6,}+"),
        ("PRIVATE KEY", r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:[^-]|-(?!----))*+"),
        # Webhooks whose path is their key.
        ("hooks.slack.com", r"(hooks\.slack\.com/[a-z]{1,20}/)[\w/-]++"),
        ("/api/webhooks/", r"(/api/webhooks/[0-9]{1,30}/)[\w-]++"),
        ("/bot", r"(/bot[0-9]{1,20}:)[\w-]++"),
        # Keys that are known by their form.
        ("eyJ", r"(?<![\w-])()eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+"),
        ("sk-", r"(sk-)(?<![\w-]sk-)(?=[\w-]{0,200}?\w{16})[\w-]{20,}+"),
        *((start, rf"({start})(?<![\w-]{start})[\w-]{{20,}}+") for start in _KEY_PREFIXES.split()),
    )
]


def without_credentials(text: str) -> str:
    """Returns the text with `***` in place of each credential. A second call changes nothing more."""
    for clue, pattern in _QUOTED:
        if clue in text:
            text = pattern.sub(_after_first_group, text)
    if "msg" in text and "input" in text:
        text = _mask_values(text, _LISTED_INPUT, _any_value)
    text = _without_url_secrets(text)
    # The lower-case copy has the same length, and is several times quicker to search than with IGNORECASE.
    lowered = text.encode("ascii", "replace").lower().decode()
    return _mask_values(text, _NAMED, _named_value, lowered)


def is_secret_name(name: str) -> bool:
    """Returns whether a field or a header of this name holds a credential."""
    return _SECRET_NAME.search(name[-40:]) is not None


def names_secret(first: str) -> bool:
    """Returns whether the name in a (name, value) pair, such as a header, marks the value as a secret."""
    return " " not in first and is_secret_name(first) and not _ERROR_CODE.match(first)


def _after_first_group(match: re.Match[str]) -> str:
    return match[1] + MASK


def _mask_values(
    text: str,
    names: re.Pattern[str],
    find: Callable[[str, re.Match[str]], tuple[int, int] | None],
    searched: str = "",
) -> str:
    """Replaces with `***` the secret at each match of the pattern `names`. `find` returns the secret's span.

    If `searched` is given, the pattern is matched against it. It is a copy of `text` of the same length, such
    as a lower-case copy.
    """
    parts, done, position = list[str](), 0, 0
    while match := names.search(searched or text, position):
        position = match.end()
        if (span := find(text, match)) and span[0] < span[1]:
            parts += text[done : span[0]], MASK
            done = position = span[1]
    return "".join([*parts, text[done:]])


def _without_url_secrets(text: str) -> str:
    if "@" in text:
        text = _mask_values(text, _AUTHORITY, _user_info)
    return _mask_values(text, _PARAMETER, _parameter_value) if "=" in text else text


def _user_info(text: str, match: re.Match[str]) -> tuple[int, int] | None:
    """Finds a URL's password, even with an unescaped `@` or `/`, or a token that is used as the user name."""
    start, rest = match.start(1), match[1]
    user, colon, _ = rest.partition(":")
    is_web = text[max(match.start() - 5, 0) : match.start()].lower().endswith(("http", "https"))
    if "/" in user or "?" in user or not colon:
        user, at, _ = re.split(r"[/?#]", user, maxsplit=1)[0].rpartition("@")
        return (start, start + len(user)) if at and is_web else None
    if user.startswith("[") or _has_port(rest, len(user), is_web):
        return None
    # Only an HTTP URL is likely to have an `@` in its path.
    host = _AFTER_HOST.search(rest, len(user)) if is_web else None
    if (end := host.start() if host else rest.rfind("@")) < len(user):
        return (start, start + user.rfind("@")) if "@" in user and is_web else None
    is_token = is_web and (end <= len(user) + 2 or len(user) >= 20)
    return start if is_token else start + len(user) + 1, start + end


def _has_port(authority: str, colon: int, is_web: bool) -> bool:
    """Returns whether the digits after a URL's colon are a port, and not the start of a password.

    Compare `host:5432/a?user=b@c` with `user:2024#Winter@host`.
    """
    if not colon or not (port := _PORT.match(authority, colon)):
        return False
    between, at, after = authority[port.end() - 1 :].partition("@")
    if (
        not at
        or between[0] in "'\\"
        or after.startswith("sha256:")
        or re.search(r"[?&][\w.-]{1,100}+=", between)
    ):
        return True
    # Only an HTTP URL is likely to have an `@` in its path.
    return is_web and between[0] == "/"


def _parameter_value(text: str, match: re.Match[str]) -> tuple[int, int] | None:
    """Finds the value of a query parameter if its name is a secret's, or if the value looks like a key."""
    start, name = match.end(), unquote(match[1]).rstrip("]")
    if is_secret_name(name) or (match[0][0] != ";" and _SECRET_IN_QUERY.search(name)):
        return start, _end(_PARAMETER_VALUE, text, start)
    value = unquote(text[start : _end(_ONE_VALUE, text, start)])
    is_random = _RANDOM.fullmatch(value) and not (
        _UUID.fullmatch(value) or _WORDS_AND_NUMBERS.fullmatch(value)
    )
    # An escaped URL, as in `?next=`, may have credentials of its own.
    if is_random or _NESTED.search(value):
        return start, _end(_PARAMETER_VALUE, text, start)
    return None


def _named_value(text: str, match: re.Match[str]) -> tuple[int, int] | None:
    """Finds the span of the secret that follows a name such as `password`, if there is a secret.

    `password: hunter2` holds a secret, and `password: too short` does not.
    """
    start, name, link = match.end(), match["name"], match["link"].strip()
    before = _NAME_BEFORE.search(text, max(match.start() - 40, 0), match.start())
    prefix, opening = before[0] if before else "", _OPENING.match(text, start)
    is_option = prefix.lstrip("('\"b").startswith("--")
    # A comma can join a header's name to its value, or an option to its value. In a list of names it does
    # not.
    if link == "," and not (opening and match["closed"] and (is_option or prefix.startswith("("))):
        return None
    if link == "," and _ERROR_CODE.match(prefix.partition("'")[2] or prefix.partition('"')[2]):
        return None
    if match["link"] == ":" and not match["closed"] and _is_in_id(text, match.start()):
        return None
    if not link and (not is_option or text.startswith("-", start)):
        return None
    if match["closed"] and link in (":", "=>") and (not opening or text.startswith("[", start)):
        return _field_value(text, match)
    if opening:
        return opening.end(), _closing(text, opening.end(), opening[1])
    if match["closed"] or (link == "=" and match["link"] != "=" and not text[start : start + 1].isalnum()):
        return None
    if match["link"] == "=" and text.startswith(("(", "{"), start):
        return _any_value(text, match)
    if name == "authorization" and (scheme := _SCHEME.match(text, start)):
        return scheme.end(), _end(_BARE, text, scheme.end())
    if link == ":" and _WHOLE_HEADER.match(text, match.start()):
        return start, _end(_HEADER_LINE, text, start)
    word = text[start : _end(_BARE, text, start, 100)]
    if match["link"] == "=":
        if word.rstrip(",)") in ("None", "True", "False") or word.startswith(MASK):
            return None
    elif link and ("(" in word or (link == "=" and not any(map(str.isdigit, word)))):
        # This is a line of source code in a traceback.
        return None
    elif ("-" not in prefix + name or is_option) and _PLAIN_WORD.fullmatch(word):
        return None
    return start, start + len(text[start : _end(_BARE, text, start)].rstrip(",;)]}"))


def _is_in_id(text: str, position: int) -> bool:
    return _IN_ID.search(text, max(position - 150, 0), position) is not None


def _field_value(text: str, match: re.Match[str]) -> tuple[int, int] | None:
    """Finds the span of a number or a collection that follows a quoted secret's name, as in JSON.

    A form's list of error messages, such as `"password": ["This field is required."]`, is not a secret.
    """
    if number := _NUMBER.match(text, match.end()):
        return number.span()
    is_collection = text.startswith(("(", "{", "["), match.end()) and not _SENTENCES.match(text, match.end())
    return _any_value(text, match) if is_collection else None


def _any_value(text: str, match: re.Match[str]) -> tuple[int, int]:
    """Finds the span of the value after a regex match: a quoted string, a word, or the inside of brackets."""
    start = match.end()
    if text[start : start + 1] not in ("[", "(", "{"):
        if opening := _OPENING.match(text, start):
            return opening.end(), _closing(text, opening.end(), opening[1])
        return start, _end(_SCALAR, text, start)
    depth, position = 0, start
    while (token := _TOKENS.search(text, position)) and token[0] != "\n":
        position = token.end()
        if token[0][-1] in "\"'":
            position = _closing(text, position, token[0]) + len(token[0])
        elif (depth := depth + (token[0] in "[({") - (token[0] in "])}")) == 0:
            return start + 1, token.start()
    return start + 1, token.start() if token else len(text)


def _closing(text: str, start: int, quote: str) -> int:
    """Returns the index of the quote that closes a quoted string in the text, or else of the line's end.

    The string may be inside another string, and then its quotes are escaped with backslashes.
    """
    for match in _QUOTES.finditer(text, start):
        slashes = len(match[0]) - 1
        if match[0] == "\n":
            return match.start()
        if match[0][-1] == quote[-1] and slashes % (2 * len(quote)) == len(quote) - 1:
            return match.end() - len(quote)
    return len(text)


def _end(pattern: re.Pattern[str], text: str, start: int, most: int | None = None) -> int:
    match = pattern.match(text, start, len(text) if most is None else start + most)
    return match.end() if match else start
