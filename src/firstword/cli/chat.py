"""The chat of `firstword run`: reading messages, and the commands that start with a slash."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from firstword.cli.attachments import read_attachments, read_images, with_attachments
from firstword.cli.conversation import Conversation
from firstword.cli.terminal import notice
from firstword.errors import RequestError
from firstword.images.sources import GivenImage

_COMMANDS = {
    "/help": "Show this list.",
    "/file": "Add the text of the file at PATH to the next message, as in /file PATH.",
    "/image": "Add the image at PATH to the next message, as in /image PATH.",
    "/system": "Set the system message, as in /system TEXT, and forget the chat.",
    "/clear": "Forget the chat.",
    "/exit": "Leave. Ctrl-D does so too.",
}
_KEYS = "Enter sends, Alt-Enter starts a new line, and Ctrl-C stops an answer."
# A path such as /etc/hosts is no command, and neither is a message of several lines.
_COMMAND = re.compile(r"(/[a-z?]+)(?: +([^\n]*))?")


def chat(
    conversation: Conversation,
    attachments: Sequence[str],
    images: Sequence[GivenImage],
    history_file: Path,
) -> None:
    """Chats until the user leaves. `attachments` and `images` go with the first message."""
    read, pending = _reader(history_file), list(attachments)
    opening = list(conversation.history)
    notice("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            text = read()
            command = _COMMAND.fullmatch(text.strip())
            match command.groups() if command else None:
                case None if text.strip():
                    message, pending = with_attachments(text, pending), []
                    shown, images = images, []
                    conversation.answer(message, shown)
                case ("/exit" | "/bye" | "/quit", _):
                    return
                case ("/clear", _):
                    conversation.history, pending, images = list(opening), [], []
                case ("/system", words) if not conversation.raw:
                    opening = [{"role": "system", "content": words}] if words else []
                    conversation.history = list(opening)
                case ("/file" | "/image" as kind, str(path)):
                    paths = [os.path.expanduser(path.strip("'\""))]
                    if kind == "/file":
                        pending += read_attachments(paths, stdin=False)
                    else:
                        images = [*images, *read_images(paths, stdin=False)]
                    notice("It goes with your next message.")
                case (name, _):
                    if name not in ("/help", "/?"):
                        notice(f"{name} cannot be used like that here.")
                    notice("\n".join([*(f"{x:9}{about}" for x, about in _COMMANDS.items()), _KEYS]))
        except KeyboardInterrupt:
            notice("")
        except EOFError:
            notice("")
            return
        except RequestError as error:
            is_too_long = error.code == "context_length_exceeded"
            notice(f"{error} /clear starts afresh." if is_too_long else str(error))


def _reader(history_file: Path) -> Callable[[], str]:
    """Returns a function that reads a message. It prompts on stderr, since stdout has answers."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory, History, InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    history: History = InMemoryHistory()
    with suppress(OSError):
        history_file.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(history_file, os.O_WRONLY | os.O_CREAT, 0o600))
        history = FileHistory(history_file)
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(sys.stderr)
    return PromptSession[str](">>> ", history=history, key_bindings=keys, output=output).prompt
