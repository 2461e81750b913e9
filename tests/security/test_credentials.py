"""What is removed from the errors that real libraries raise, and what stays."""

import http.client
import json
import subprocess
import sys
import urllib.request

import httpx2
import psycopg
import pydantic
import pytest
import redis
import requests
import sqlalchemy
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.credential_masking import without_credentials
from orchestrator.worker.failure_conversion import failure_of

KEY = "hunter2x"


class Login(pydantic.BaseModel):
    port: int


def answered(url):
    with httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(500))) as client:
        client.get(url).raise_for_status()


def listed_faults():
    try:
        Login(port={"a": ["]", KEY]})
    except pydantic.ValidationError as error:
        raise RuntimeError(f"{error.errors()} {error.json()}") from None


def inserted():
    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as connection:
        connection.execute(sqlalchemy.text("INSERT INTO absent VALUES (:a, :b)"), {"a": "]", "b": KEY})


def header():
    connection = http.client.HTTPConnection("127.0.0.1")
    connection.putrequest("GET", "/")
    connection.putheader("X-Own", f"{KEY}\n")


# None of these gets as far as a connection.
RAISED = {
    "httpx password": (lambda: answered(f"https://ana:{KEY}@shop.invalid/v1"), "ana:***@shop.invalid/v1"),
    "httpx query": (lambda: answered(f"https://shop.invalid/?page=2&key={KEY}&n=1"), "page=2&key=***&n=1"),
    "httpx nested query": (
        lambda: answered(f"https://shop.invalid/?auth%5Btoken%5D={KEY[:9]}"),
        "token%5D=***",
    ),
    "httpx key as user": (lambda: answered(f"https://{KEY}:x@shop.invalid/v1"), "https://***@shop.invalid"),
    "httpx port": (lambda: httpx2.URL(f"https://ana:{KEY}/x@shop.invalid"), "Invalid port"),
    "urllib password": (
        lambda: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://ana:{KEY}@127.0.0.1/"
        ),
        "nonnumeric port",
    ),
    "urllib query": (lambda: urllib.request.Request(f"shop/v1?token={KEY}"), "unknown url type"),
    "http.client header": (header, "Invalid header value"),
    "requests header": (
        lambda: requests.Request("GET", "http://shop.invalid", {"X-Own": f"{KEY}\n"}).prepare(),
        "in header value",
    ),
    "psycopg percent": (lambda: psycopg.conninfo.conninfo_to_dict(f"postgresql://a:{KEY}%zz@h/d"), "percent"),
    "psycopg spaces": (lambda: psycopg.conninfo.conninfo_to_dict(f"postgresql://a:{KEY} b@h/d"), "spaces"),
    "psycopg scheme": (lambda: psycopg.conninfo.conninfo_to_dict(f"pg://a:{KEY}@h/d"), "pg://a:***@h/d"),
    "redis": (lambda: redis.Redis.from_url(f"redis://:{KEY}/x@cache:6379"), "Port could not"),
    "pydantic": (lambda: Login(pw=KEY), "Field required [type=missing, input_value=***, input_type=dict]"),
    "pydantic errors()": (listed_faults, "Input should be a valid integer"),
    "SQLAlchemy": (inserted, "[SQL: INSERT INTO absent VALUES (?, ?)]\n[parameters: ***]\n"),
    "subprocess": (
        lambda: subprocess.run([sys.executable, "-Sc", "1/0", "--password", KEY], check=True),
        "'--password', '***']",
    ),
}


@pytest.mark.parametrize("name", RAISED)
def test_a_librarys_error_loses_the_secret_and_keeps_the_cause(name):
    call, kept = RAISED[name]
    with pytest.raises(Exception, match=KEY) as raised:
        call()

    failure = failure_of(raised.value)

    assert KEY not in failure.model_dump_json()
    assert kept in failure.message
    assert KEY not in without_credentials(repr(str(raised.value)) + "\n" + json.dumps(str(raised.value)))


@pytest.mark.parametrize(
    "text",
    [
        "amqp://guest:<p@ss/w0rd>@mq:5672/vhost is down",
        "postgresql://app:<a#b?c>@db/shop",
        "postgresql://app:<12345>@db/shop",
        "redis://:<pw>@cache:6379/0, redis://:<other>@spare/0",
        "https://<ghtoken>@git.invalid/a.git",
        "https://<sk_1:>@api.invalid/charges",
        "https://ana:<pw>@shop.invalid/users/bo@shop.invalid",
        r'{"url": "https:\/\/ana:<pw>@shop.invalid\/"}',
        "Max retries exceeded with url: /v1?q=shoes&appid=<abc> (Caused by",
        "/o?X-Amz-Credential=<AK%2F2026>&X-Amz-Expires=60&X-Amz-Signature=<ab12>",
        "/v1?k=<a1b2c3d4e5f6a7b8c9d0e1f2a3b4>&page=2",
        "/login?next=<https%3A%2F%2Fa%3Ab%40c>&page=2",
        "/cb#access_token=<abc>&state=1",
        "host=db password=<pw> dbname=shop",
        "host=db password='<two words>' dbname=shop",
        "PGPASSWORD=<pw> psql",
        "Config(user='ana', api_key='<a\\'b>', retries=3)",
        "Client(auth=(<'ana', 'pw'>), timeout=3)",
        "Authorization: Bearer <abc>\nAccept: text/plain",
        "authorization: Basic <YTpi>",
        'Authorization: <Digest username="a", response="b">\nHost: shop',
        "X-Api-Key: <abcdef>",
        "Cookie: <a=1; sid=2>\r\nHost: shop",
        "Headers({'x-api-key': '<abc>', 'accept': '*/*'})",
        "[(b'authorization', b'<Basic YTpi>'), (b'host', b'shop')]",
        '{"client_secret":"<abc>","error":"bad"}',
        r'"{\"password\": \"<abc>\", \"user\": \"ana\"}"',
        "password: <hunter2> was refused",
        "sent Bearer <abc.def-123> twice",
        "Incorrect API key provided: sk-<proj-abcdefghijklmnopqrstuvwx>.",
        "https://hooks.slack.com/services/<T0/B0/abc> gave 404",
        "mysql --password <s3cret> shop",
        "postgresql://app:<2024#Winter>@db/x",
        "redis://:<1234/abc>@h and amqp://u:<12?a>@h",
        "https://ana:<2024#Winter>@shop.invalid/",
        "{'DD-APPLICATION-KEY': '<abc>', 'X-License-Key': '<abc>', 'X-Idempotency-Key': 'k1'}",
        "X-Algolia-Key: <abcdef>",
        "{'auth': (<'ana', 'hunter2'>), 'credentials': {<'key': 'a'>}, 'n': 1}",
        '{"password": <123456>, "auth": [<"ana", "pw">]}',
        "/cb?code=<abc>&key=<abc>&auth_code=<abc>&user[key]=<abc>",
        "curl -H 'X-Api-Key:<abc1>' as password:<hunter2>",
        "Run 'reset-password:4711' is failed: token:<abc1>",
    ],
)
def test_only_the_secret_is_masked(text):
    first, *rest = text.split("<")
    masked = first + "".join("***" + part.partition(">")[2] for part in rest)

    assert without_credentials(text.replace("<", "").replace(">", "")) == masked
    assert without_credentials(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "Invalid token: expired. The password is too short. Bearer token missing.",
        "Unexpected token: }",
        "Authorization: denied for this user",
        "field 'password': Field required",
        "KeyError: 'token'",
        "Missing: ['token', 'user'], password, name",
        "max_tokens=4096 is over the limit, with key='order-17' and token=None",
        "https://shop.invalid:8443/users/ana@shop.invalid?page=2&sort=name",
        "https://shop.invalid/@ana/posts?id=0b0e7a52-6f0c-4f0e-9a3b-1c2d3e4f5a6b",
        "postgresql://app@db:5432/shop, ssh://git@host/a.git and http://[::1]:80/a@b",
        "Write to ana@shop.invalid: 3 of 4 failed at 12:30:01.",
        "    token = fetch(user)\n    if password == given:\n    secret: str = load()",
        "/orders?country_code=DE&status_code=404&error_code=declined&sort_key=name&next_token=c17",
        "/files?name=report-2024-01-01-final-version",
        "('invalid_token', 'expired')",
        "{'Idempotency-Key': 'k1', 'password': ['This field is required.'], 'token': None}",
        "Run 'reset-password:4711', fact 'user:7:session_id:17' and run 'sk-learn-training-job-2024-01-01'",
        "postgresql://db:5432/shop?user=ana@shop and docker://registry:5000/img@sha256:abc",
        "The author: Ana. compass=north, bypass=on",
    ],
)
def test_an_ordinary_message_stays_as_it_is(text):
    assert without_credentials(text) == text


PIECES = [
    *"\"'\\:=@/?&,()[]{} \n",
    "://",
    "https",
    "password",
    "x-token",
    "cookie",
    "a1",
    "'msg': 'a', 'input': ",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_no_text_before_a_url_hides_its_password(text):
    assert KEY not in without_credentials(f"{text}\nhttps://ana:{KEY}@shop.invalid/")


def test_what_postgresql_could_not_convert_is_masked(postgres):
    with pytest.raises(Exception, match="hunter2") as raised:
        postgres.sql("SELECT CAST(%s AS text)::integer", "hunter2")

    assert without_credentials(str(raised.value)) == 'invalid input syntax for type integer: "***"'
