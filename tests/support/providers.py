"""A server on loopback that speaks OpenAI's and Anthropic's protocols, and bills by their caching rules.

A token is four characters of JSON. Each answer is numbered, so that a replay can be told from a new one.
"""

import gzip
import json
import threading
import time
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MIN_CACHED_TOKENS = 1024
LOOK_BACK_BLOCKS = 20
MARKERS = ("cache_control", "prompt_cache_breakpoint")


class Refused(Exception):
    pass


def blocks_of(request):
    """The prompt as (role, block), in the providers' order."""
    turns = request.get("messages") or request["input"]
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    system = {"role": "system", "content": request.get("system") or request.get("instructions") or []}
    blocks = [("tools", tool) for tool in request.get("tools", [])]
    for turn in (system, *turns):
        content = turn.get("content")
        if isinstance(content, str):
            content = [{"type": "input_text" if "input" in request else "text", "text": content}]
        blocks += [(turn.get("role"), block) for block in ([turn] if content is None else content)]
    return blocks


class Provider(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.headers, self.prefixes = [], [], set()
        self.edit = lambda text: text  # Changes each body or event, as JSON text.
        self.refuses = lambda request, headers: None  # A status, or None.
        self.units = 0.0
        self.delay, self.fault = 0, None
        self.was_asked, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()

    def bill(self, request, is_anthropic):
        """Tokens in all, read and written."""
        blocks, prefixes = blocks_of(request), [request["model"]]
        for role, block in blocks:
            prefixes.append(
                prefixes[-1] + json.dumps([role, {k: v for k, v in block.items() if k not in MARKERS}])
            )
        marked = {
            end: block[name] for end, (_, block) in enumerate(blocks, 1) for name in MARKERS if name in block
        }
        if is_anthropic:
            ends = self._anthropic_ends(request, blocks, marked)
            searched = {end - back for end in ends for back in range(min(LOOK_BACK_BLOCKS, end))}
        else:
            ends, searched = self._openai_ends(request, blocks, marked), range(1, len(prefixes))
        read = max((len(prefixes[end]) // 4 for end in searched if prefixes[end] in self.prefixes), default=0)
        kept = [prefixes[end] for end in ends if len(prefixes[end]) // 4 >= MIN_CACHED_TOKENS]
        self.prefixes.update(kept)
        is_free = not is_anthropic and request["model"] < "gpt-5.6"
        written = 0 if is_free else max(max((len(prefix) // 4 for prefix in kept), default=0) - read, 0)
        total = len(prefixes[-1]) // 4
        self.units += total - 0.9 * read + 0.25 * written
        return total, read, written

    @staticmethod
    def _anthropic_ends(request, blocks, marked):
        markers = [*marked.values(), *filter(None, [request.get("cache_control")])]
        lifetimes = [marker.get("ttl", "5m") for marker in markers]
        if len(markers) > 4:
            raise Refused("A maximum of 4 blocks with cache_control may be provided.")
        if lifetimes != sorted(lifetimes):
            raise Refused("A 1h marker must not come after a 5m one.")
        if any("thinking" in blocks[end - 1][1] or blocks[end - 1][1].get("text") == "" for end in marked):
            raise Refused("This block takes no marker.")
        return [*marked, *([len(blocks)] if request.get("cache_control") else [])]

    @staticmethod
    def _openai_ends(request, blocks, marked):
        if request["model"] < "gpt-5.6":
            if marked:
                raise Refused("Unknown parameter: prompt_cache_breakpoint.")
            return range(1, len(blocks) + 1)
        if len(marked) > 4:
            raise Refused("At most 4 breakpoints.")
        return [*(marked if request.get("prompt_cache_key") else ()), len(blocks)]


def chat_answer(request, text, total, read, written):
    details = {"cached_tokens": read, "cache_write_tokens": written}
    usage = {
        "prompt_tokens": total,
        "completion_tokens": 5,
        "total_tokens": total + 5,
        "prompt_tokens_details": details,
    }
    head = {"id": "chat", "created": 1, "model": request["model"]}
    message, reason = {"role": "assistant", "content": text}, "stop"
    deltas = [{"role": "assistant", "content": text[:3]}, {"content": text[3:]}]
    if "tools" in request:
        call = {
            "id": "call",
            "type": "function",
            "function": {"name": "look", "arguments": json.dumps({"for": text})},
        }
        message, reason = message | {"tool_calls": [call]}, "tool_calls"
        deltas.append({"tool_calls": [call | {"index": 0}]})
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reason}]
    events = [head | {"object": "chat.completion.chunk", "choices": [{"index": 0} | one]} for one in choices]
    if request.get("stream_options", {}).get("include_usage"):
        events.append(events[0] | {"choices": [], "usage": usage})
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, [*events, "[DONE]"]


def responses_answer(request, text, total, read, written):
    details = {"cached_tokens": read, "cache_write_tokens": written}
    usage = {
        "input_tokens": total,
        "output_tokens": 5,
        "total_tokens": total + 5,
        "input_tokens_details": details,
    }
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "id": "message", "role": "assistant", "status": "completed", "content": [part]}
    call = {
        "type": "function_call",
        "call_id": "call",
        "name": "look",
        "arguments": json.dumps({"for": text}),
    }
    head = {"id": "response", "object": "response", "created_at": 1, "model": request["model"]}
    head |= {name: request[name] for name in ("tools", "user") if name in request}
    body = head | {
        "status": "completed",
        "output": [item, *([call] if "tools" in request else [])],
        "usage": usage,
    }
    place = {"output_index": 0, "content_index": 0, "item_id": "message"}
    return body, [
        {"type": "response.created", "response": head | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        {"type": "response.content_part.added", "part": part | {"text": ""}} | place,
        *(
            {"type": "response.output_text.delta", "delta": piece, "logprobs": []} | place
            for piece in (text[:3], text[3:])
        ),
        {"type": "response.completed", "response": body},
    ]


def messages_answer(request, text, total, read, written):
    usage = {"input_tokens": total - read - written, "output_tokens": 5}
    usage |= {"cache_read_input_tokens": read or None, "cache_creation_input_tokens": written or None}
    head = {
        "id": "message",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "usage": usage,
    }
    blocks = [
        (
            {"type": "text", "text": ""},
            [{"type": "text_delta", "text": piece} for piece in (text[:3], text[3:])],
        )
    ]
    content, reason = [{"type": "text", "text": text}], "end_turn"
    if "tools" in request:
        call = {"type": "tool_use", "id": "call", "name": "look", "input": {"for": text}}
        blocks.append(
            (call | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(call["input"])}])
        )
        content, reason = [*content, call], "tool_use"
    events = [{"type": "message_start", "message": head | {"content": []}}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}})
    return head | {"content": content, "stop_reason": reason}, [*events, {"type": "message_stop"}]


def embeddings_answer(request):
    inputs = request["input"]
    inputs = [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs
    data = [
        {"object": "embedding", "index": index, "embedding": [zlib.crc32(repr(one).encode()) / 2**32, 0.5]}
        for index, one in enumerate(inputs)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, inputs)))
    return {"object": "list", "model": request["model"], "data": data, "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """Says what it got."""
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.headers.append(self.headers)
        self._send(207, {"method": self.command, "path": self.path, "body": body.hex()})

    do_PUT = do_DELETE = do_GET

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        server.headers.append(self.headers)
        text, fault, server.fault = f"Answer {len(server.requests)} \u2713", server.fault, None
        server.was_asked.set()
        server.may_answer.wait()
        time.sleep(server.delay)
        error = {"type": "error", "error": {"type": "api_error", "message": "Overloaded"}}
        if status := server.refuses(request, self.headers):
            return self._send(status, error)
        if (name := self.path.partition("?")[0].rpartition("/")[2]) == "embeddings":
            return self._send(200, embeddings_answer(request))
        answer = {"completions": chat_answer, "responses": responses_answer}.get(name, messages_answer)
        request = {"model": "in the path"} | request
        try:
            body, events = answer(request, text, *server.bill(request, answer is messages_answer))
        except Refused as reason:
            return self._send(
                400, {"type": "error", "error": {"type": "invalid_request_error", "message": str(reason)}}
            )
        if fault == "status" or not request.get("stream"):
            return self._send(500 if fault == "status" else 200, error if fault else body)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in {None: events, "cut": events[:-2], "error": [*events[:2], error, *events[2:]]}[fault]:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
            time.sleep(server.delay / 5)
            self.wfile.write(f"{name}data: {server.edit(data)}\n\n".encode())
        return None

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(gzip.compress(self.server.edit(json.dumps(body, ensure_ascii=False)).encode()))

    def log_message(self, *arguments):
        pass


@contextmanager
def provider():
    with Provider() as server:
        server.handle_error = lambda *_: None  # Some tests hang up early.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def run_agent(client, steps=20):
    """An Anthropic agent with 8 tools and a long system prompt, whose history grows by a tool call a step."""
    schema = {"type": "object", "properties": {"for": {"type": "string"}}}
    tools = [
        {"name": f"tool{n}", "description": f"Looks in archive {n}. " * 20, "input_schema": schema}
        for n in range(8)
    ]
    messages = [{"role": "user", "content": "Find the cause of the outage."}]
    for step in range(steps):
        answer = client.messages.create(
            model="claude-sonnet-5",
            max_tokens=99,
            system="Work with care. " * 400,
            tools=tools,
            messages=messages,
        )
        result = {"type": "tool_result", "tool_use_id": "call", "content": f"Line {step} of the log. " * 60}
        messages += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
