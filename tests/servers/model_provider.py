"""A local server that speaks OpenAI's Chat Completions and Responses protocols, as a test scripts it."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from tests.helpers import PATIENCE_S

API_KEY = "sk-test-key-that-must-not-reach-the-log"


class Call(NamedTuple):
    """A tool call. Text in `arguments` is sent as it is. Without an `id`, the call gets a new one."""

    name: str
    arguments: dict[str, Any] | str = "{}"
    id: str | None = None


class Hold:
    """Stops a reply until the test releases it. A stream stops after its first piece of text."""

    def __init__(self):
        self._reached, self._released = threading.Event(), threading.Event()

    def wait_until_reached(self):
        assert self._reached.wait(PATIENCE_S), "the request never came"

    def release(self):
        self._released.set()

    def _block(self):
        self._reached.set()
        self._released.wait(PATIENCE_S)


@dataclass
class Reply:
    """A model's answer. `text` may be a list of pieces, and a stream then sends them one by one."""

    text: str | Sequence[str] = ()
    calls: Sequence[Call] = ()
    input_tokens: int = 10
    output_tokens: int = 5
    hold: Hold | None = None
    # Closes the connection after the first piece of a stream, or halfway through any other body.
    cut: bool = False
    # More items of the output, such as a custom tool's call. Only the Responses protocol has these.
    items: Sequence[dict[str, Any]] = ()
    # Ends a stream's body cleanly after its first piece, with nothing that says the answer is whole.
    ends_early: bool = False
    # Even with this, a Chat Completions stream has usage only if the request asks for it.
    has_usage: bool = True

    @property
    def pieces(self):
        return [self.text] if isinstance(self.text, str) else list(self.text)


@dataclass
class Failure:
    """An error response."""

    status: int
    message: str = "the provider says no"
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


def rate_limited(seconds):
    return Failure(429, "slow down", "rate_limit_exceeded", {"Retry-After": str(seconds)})


def in_turn(*replies):
    """Returns a script that gives these replies in order of arrival, and then the last one for ever."""
    left = list(replies)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


class Message(NamedTuple):
    """`role` is "system", "user", "assistant" or "tool". A tool's message has the name of its `tool`."""

    role: str
    text: str
    calls: tuple[Call, ...] = ()
    tool: str | None = None


@dataclass
class Request:
    """A request, which reads the same in both protocols. `protocol` is "chat" or "responses"."""

    protocol: str
    body: dict[str, Any]
    headers: dict[str, str]

    @property
    def model(self):
        return self.body.get("model")

    @property
    def is_streamed(self):
        return bool(self.body.get("stream"))

    @property
    def tools(self):
        """The definition of each tool that is offered, by name."""
        offered = [tool.get("function", tool) for tool in self.body.get("tools") or ()]
        return {tool.get("name", tool.get("type")): tool for tool in offered}

    @property
    def messages(self):
        items = self.body.get("messages", self.body.get("input", []))
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        found = [Message("system", self.body["instructions"])] if self.body.get("instructions") else []
        names = {}
        for item in items:
            calls = _calls_in(item)
            names.update({call.id: call.name for call in calls})
            if item.get("type") == "function_call_output" or item.get("role") == "tool":
                name = names.get(item.get("call_id", item.get("tool_call_id")))
                found.append(Message("tool", _text_of(item.get("output", item.get("content"))), tool=name))
            elif calls or "role" in item:
                role = item.get("role", "assistant").replace("developer", "system")
                found.append(Message(role, _text_of(item.get("content")), calls))
        return found

    @property
    def instructions(self):
        return "\n".join(self._texts("system"))

    @property
    def prompt(self):
        """The user's last message."""
        return self._texts("user")[-1]

    @property
    def results(self):
        """What the tools have returned so far, as text."""
        return self._texts("tool")

    def _texts(self, role):
        return [message.text for message in self.messages if message.role == role]


class ModelProvider:
    """`script` gets each `Request` on a thread of its own, and returns a `Reply`, a `Failure` or text."""

    def __init__(self):
        self.script: Callable[[Request], Reply | Failure | str] = lambda request: "Hello."
        self.requests: list[Request] = []
        self._holds, self._script_errors, self._lock = [], [], threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size, self._server.provider = 128, self
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        """Stops the server, and raises the first error that the script raised."""
        for hold in self._holds:
            hold.release()
        self._server.shutdown()
        self._server.server_close()
        if self._script_errors:
            raise self._script_errors[0]

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
        try:
            reply = self.script(request)
        except Exception as error:
            self._script_errors.append(error)
            reply = Failure(400, f"the test's script raised {error!r}")
        if getattr(reply, "hold", None):
            self._holds.append(reply.hold)
        return number, Reply(reply) if isinstance(reply, str) else reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        # Tests kill clients in the middle of a reply.
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        protocol = {"/v1/chat/completions": "chat", "/v1/responses": "responses"}.get(self.path)
        if not protocol:
            return self._fail(Failure(404, f"there is no {self.path}"))
        request = Request(protocol, body, {name.lower(): value for name, value in self.headers.items()})
        number, reply = self.server.provider._answer(request)
        if isinstance(reply, Failure):
            return self._fail(reply)
        answer = (_ChatAnswer if protocol == "chat" else _ResponsesAnswer)(request, reply, number)
        if request.is_streamed:
            return self._stream(answer.events(), reply)
        if reply.hold:
            reply.hold._block()
        return self._send(200, answer.whole(), {}, reply.cut)

    def _fail(self, failure):
        error = {"message": failure.message, "type": "error", "param": None, "code": failure.code}
        self._send(failure.status, {"error": error}, failure.headers)

    def _begin(self, status, headers):
        self.send_response(status)
        # A connection that is kept would tie a client to the event loop that first used it.
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, status, body, headers, cut=False):
        data = json.dumps(body).encode()
        self._begin(status, {**headers, "Content-Type": "application/json", "Content-Length": len(data)})
        self.wfile.write(data[: len(data) // 2] if cut else data)

    def _stream(self, events, reply):
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events:
            if event is not _MIDDLE:
                data = event.encode()
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
                continue
            if reply.hold:
                reply.hold._block()
            if reply.cut:
                return
            if reply.ends_early:
                break
        self.wfile.write(b"0\r\n\r\n")


# Marks the place in a stream at which it is held, cut or ended early.
_MIDDLE = object()


class _Answer:
    def __init__(self, request, reply, number):
        self.request, self.reply, self.number = request, reply, number
        self.text = "".join(reply.pieces)
        self.calls = [
            Call(
                call.name,
                call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments),
                call.id or f"call_{number}_{index}",
            )
            for index, call in enumerate(reply.calls)
        ]

    def _text_events(self, event_of):
        yield from map(event_of, self.reply.pieces[:1])
        yield _MIDDLE
        yield from map(event_of, self.reply.pieces[1:])


class _ChatAnswer(_Answer):
    def whole(self):
        message = {"role": "assistant", "content": self.text or None}
        if self.calls:
            message["tool_calls"] = list(map(self._call, self.calls))
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason()}
        return self._body("chat.completion", [choice], **self._usage())

    def events(self):
        yield self._delta({"role": "assistant", "content": ""})
        yield from self._text_events(lambda piece: self._delta({"content": piece}))
        for index, call in enumerate(self.calls):
            yield self._delta({"tool_calls": [{"index": index, **self._call(call._replace(arguments=""))}]})
            yield self._delta({"tool_calls": [{"index": index, "function": {"arguments": call.arguments}}]})
        yield self._delta({}, self._finish_reason())
        if self.reply.has_usage and (self.request.body.get("stream_options") or {}).get("include_usage"):
            yield self._chunk([], **self._usage())
        yield "data: [DONE]\n\n"

    def _delta(self, delta, finish_reason=None):
        return self._chunk([{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, choices, **more):
        return f"data: {json.dumps(self._body('chat.completion.chunk', choices, **more))}\n\n"

    def _body(self, kind, choices, **more):
        head = {"id": f"chatcmpl-{self.number}", "object": kind, "created": 1_700_000_000}
        return {**head, "model": self.request.model, "choices": choices, **more}

    def _call(self, call):
        return {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _finish_reason(self):
        return "tool_calls" if self.calls else "stop"

    def _usage(self):
        read, written = self.reply.input_tokens, self.reply.output_tokens
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {"usage": usage} if self.reply.has_usage else {}


class _ResponsesAnswer(_Answer):
    _sequence = -1

    def whole(self):
        read, written = self.reply.input_tokens, self.reply.output_tokens
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        }
        return self._body("completed", self._items(), usage if self.reply.has_usage else None)

    def events(self):
        yield self._event("created", response=self._body("in_progress", [], None))
        if not self.text:
            yield _MIDDLE
        for index, item in enumerate(self._items()):
            place = {"item_id": item["id"], "output_index": index}
            is_text = item["type"] == "message"
            empty = {**item, "status": "in_progress", **({"content": []} if is_text else {"arguments": ""})}
            yield self._event("output_item.added", output_index=index, item=empty)
            if is_text:
                yield from self._message_events(item["content"][0], {**place, "content_index": 0})
            elif item["type"] == "function_call":
                yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
                yield self._event(
                    "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
                )
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event("completed", response=self.whole())

    def _message_events(self, part, place):
        yield self._event("content_part.added", **place, part={**part, "text": ""})
        yield from self._text_events(
            lambda piece: self._event("output_text.delta", **place, delta=piece, logprobs=[])
        )
        yield self._event("output_text.done", **place, text=self.text, logprobs=[])
        yield self._event("content_part.done", **place, part=part)

    def _event(self, kind, **fields):
        self._sequence += 1
        data = {"type": f"response.{kind}", "sequence_number": self._sequence, **fields}
        return f"event: response.{kind}\ndata: {json.dumps(data)}\n\n"

    def _items(self):
        part = {"type": "output_text", "text": self.text, "annotations": []}
        message = {"type": "message", "id": f"msg_{self.number}", "role": "assistant", "content": [part]}
        calls = [
            {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": arguments}
            for name, arguments, id in self.calls
        ]
        items = [*([message] if self.text else []), *calls, *self.reply.items]
        return [{**item, "status": "completed"} for item in items]

    def _body(self, status, output, usage):
        return {
            "id": f"resp_{self.number}",
            "object": "response",
            "created_at": 1_700_000_000,
            "status": status,
            "model": self.request.model,
            # The real service repeats these two in each response.
            "instructions": self.request.body.get("instructions"),
            "tools": self.request.body.get("tools") or [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "output": output,
            "usage": usage,
        }


def _calls_in(item):
    if item.get("type") == "function_call":
        return (Call(item["name"], item["arguments"], item["call_id"]),)
    made = item.get("tool_calls") or ()
    return tuple(Call(call["function"]["name"], call["function"]["arguments"], call["id"]) for call in made)


def _text_of(content):
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""
