"""Chats of any order of roles, in which every text is unique."""

_CALLS = {"call": 1, "two calls": 2, "text and call": 1}
KINDS = ["system", "developer", "user", "assistant", "empty", "tool", *_CALLS]


def chat_of(kinds):
    """A result answers the oldest call that has none, or else no call at all."""
    chat, unanswered = [], []
    for place, kind in enumerate(kinds):
        role = "assistant" if kind in ("empty", *_CALLS) else kind
        has_text = kind not in ("empty", "call", "two calls")
        chat.append({"role": role, "content": f"text{place}." * has_text})
        for index in range(_CALLS.get(kind, 0)):
            function = {"name": (name := f"call{place}_{index}"), "arguments": '{"a": 1}'}
            call = {"id": name, "type": "function", "function": function}
            chat[-1].setdefault("tool_calls", []).append(call)
            unanswered.append(name)
        if kind == "tool":
            chat[-1]["tool_call_id"] = unanswered.pop(0) if unanswered else "lost"
    return chat


def texts_of(chat):
    names = [call["function"]["name"] for m in chat for call in m.get("tool_calls", ())]
    return names + [message["content"] for message in chat if message["content"]]
