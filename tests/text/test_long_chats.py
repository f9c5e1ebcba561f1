"""Fitting a chat to its template keeps nothing that grows with the chat."""

from firstword.text.roles import RoleFitter
from support.peak_memory import traced_bytes


def test_the_turns_of_a_long_chat_leave_no_outlines_behind():
    renders = []

    def render(messages, offers_tools):
        renders.append(len(messages))
        return "".join(message["content"] for message in messages)

    fitter = RoleFitter(render)
    chat = [{"role": role, "content": "a"} for role in ["user", "assistant"] * 300]

    def converse():
        for end in range(581, 600, 2):
            assert fitter.fit(chat[:end], False) == fitter.fit(chat[:end], False) == chat[:end]

    kept_bytes, _ = traced_bytes(converse)
    assert kept_bytes < 20_000
    assert renders == list(range(581, 600, 2))  # each outline is rendered only once
