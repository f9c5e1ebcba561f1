"""The shapes of /v1/chat/completions."""

from firstword.request import Piece
from firstword.server.replies import Json, Reply


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, piece: Piece) -> Json:
        message = {"role": "assistant", "content": piece.text, "refusal": None}
        reason = piece.result and piece.result.finish_reason
        return self._tokens(piece) | {"message": message, "finish_reason": reason}

    def _deltas(self, piece: Piece) -> list[Json]:
        blank = {"index": piece.choice, "delta": {}, "logprobs": None, "finish_reason": None}
        deltas = []
        if piece.prompt_token_ids:
            deltas.append(blank | {"delta": {"role": "assistant", "content": ""}})
        if piece or piece.logprobs or self._wants_ids:
            deltas.append(blank | self._tokens(piece) | {"delta": {"content": piece.text}})
        if piece.result:
            deltas.append(blank | {"finish_reason": piece.result.finish_reason})
        return deltas

    def _prompt_fields(self, piece: Piece) -> Json:
        return {"prompt_token_ids": piece.prompt_token_ids} if self._wants_ids else {}

    def _tokens(self, piece: Piece) -> Json:
        fields: Json = {"index": piece.choice, "logprobs": None}
        if piece.logprobs is not None:
            content = [
                self._entry(entry.token_id, entry.logprob)
                | {"top_logprobs": [self._entry(*other) for other in entry.top]}
                for entry in piece.logprobs
            ]
            fields["logprobs"] = {"content": content, "refusal": None}
        if self._wants_ids:
            fields["token_ids"] = piece.token_ids
        return fields

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._spelling(token), "logprob": logprob, "bytes": data}
