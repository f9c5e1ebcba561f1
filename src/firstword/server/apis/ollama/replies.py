"""Shapes the replies of /api/chat and /api/generate, whose streams have a JSON object a line."""

import time
from abc import abstractmethod
from datetime import UTC, datetime
from functools import partial

from firstword.request import Logprob, Piece, Result
from firstword.server.json_text import Json, read_arguments, to_json
from firstword.server.reply import Framing, Reply
from firstword.text.tokenizer import Tokenizer

# Clients parse every line, so there is no filler to keep a quiet stream alive.
JSON_LINES = Framing("application/x-ndjson", lambda chunk: to_json(chunk) + "\n")


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Converts a duration. The result is never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


class OllamaReply(Reply):
    framing = JSON_LINES

    def __init__(self, model: str, tokenizer: Tokenizer, load_s: float) -> None:
        super().__init__(choices_per_prompt=1)
        self._model, self._tokenizer, self._load_s = model, tokenizer, load_s

    @staticmethod
    @abstractmethod
    def text_fields(piece: Piece, result: Result | None = None) -> Json:
        """Returns the fields that hold a piece's text, and with `result` its tool calls too."""

    def whole(self, pieces: list[Piece]) -> Json:
        [piece] = pieces
        assert piece.result
        self.results = [piece.result]
        return self._chunk(piece, piece.result) | self._ending(piece.result)

    def chunks(self, piece: Piece) -> list[Json]:
        """Calls come whole, as in Ollama, and the last chunk has no text."""
        result, chunks = piece.result, []
        if piece.text or piece.reasoning or piece.logprobs or (result and result.tool_calls):
            chunks.append(self._chunk(piece, result))
        if result:
            self.results.append(result)
            chunks.append(self._chunk(Piece("")) | self._ending(result))
        return chunks

    def _chunk(self, piece: Piece, result: Result | None = None) -> Json:
        chunk = {"model": self._model, "created_at": timestamp(), **self.text_fields(piece, result)}
        if piece.logprobs:
            chunk["logprobs"] = [partial(self._logprob, each) for each in piece.logprobs]
        return chunk | {"done": False}

    def _ending(self, result: Result) -> Json:
        timings = result.timings
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(self._load_s + timings.total_s),
            "load_duration": nanoseconds(self._load_s),
            "prompt_eval_count": len(result.prompt_token_ids),
            "prompt_eval_cached_count": result.cached_tokens,
            "prompt_eval_duration": nanoseconds(timings.prefill_s),
            "eval_count": len(result.token_ids),
            # The first token comes with the prompt, so it is counted at the others' pace.
            "eval_duration": nanoseconds(
                len(result.token_ids) * (timings.tpot_s or timings.prefill_s)
            ),
        }

    def _logprob(self, each: Logprob) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._tokenizer.token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        top = {"top_logprobs": [entry(*pair) for pair in each.top]} if each.top else {}
        return entry(each.token_id, each.logprob) | top


class OllamaChatReply(OllamaReply):
    @staticmethod
    def text_fields(piece: Piece, result: Result | None = None) -> Json:
        message: Json = {"role": "assistant", "content": piece.text}
        if piece.reasoning:
            message["thinking"] = piece.reasoning
        for call in result.tool_calls if result else ():
            arguments = read_arguments(call.arguments)
            function = {"index": call.index, "name": call.name, "arguments": arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return {"message": message}


class OllamaGenerateReply(OllamaReply):
    gives_context = True

    @staticmethod
    def text_fields(piece: Piece, result: Result | None = None) -> Json:
        return {"response": piece.text} | ({"thinking": piece.reasoning} if piece.reasoning else {})

    def _ending(self, result: Result) -> Json:
        context = {"context": result.prompt_token_ids + result.token_ids}
        return super()._ending(result) | (context if self.gives_context else {})
