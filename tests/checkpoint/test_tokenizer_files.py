"""Tokenizers and chat templates, in each form that a model's files give them."""

import base64
import json
from unittest import mock

import pytest
import tokenizers
import transformers
from huggingface_hub import try_to_load_from_cache

from firstword import LLM, ModelError, SamplingParams
from firstword.checkpoint.bpe import BYTE_OF
from firstword.checkpoint.gguf.tokenizer import read_end_ids, read_vocabulary
from firstword.checkpoint.pretrained import Pretrained
from firstword.checkpoint.source import Folder
from firstword.speculation.drafter import DraftBudget
from firstword.text.tokenizer import Tokenizer
from support.checkpoints import GPT2, TEMPLATE, VOCAB, copy_of, edit_json, save_tiny
from support.gguf_files import convert
from support.logits import FOREIGN_TEXT, assert_same_bits, our_logits, random_tokens

pytestmark = pytest.mark.slow

SAMPLE = "I'M camelCase's  1234567 a世界 (x):\n/y"
LLAMA3_WORDS = "I|'M| camelCase|'s| | |123|456|7| a世界| (|x|):\n|/y"
GPT2_WORDS = "I|'|M| camelCase|'s| | 1234567| a世界| (|x|):|\n|/|y"


def metadata(architecture="llama", **values):
    """That of a byte-level file, in which no merge leads to the token "hello"."""
    usual = {"model": "gpt2", "tokens": ["<s>", "hello", *BYTE_OF], "merges": [], "bos_token_id": 0}
    prefixed = {f"tokenizer.ggml.{key}": value for key, value in (usual | values).items()}
    return prefixed | {"general.architecture": architecture}


# Granite 3's and SmolLM3's rows follow their tokenizer.json, and the others follow llama.cpp.
@pytest.mark.parametrize(
    ("architecture", "name", "words", "adds_bos", "whole_words"),
    [
        ("lfm2", "lfm2", LLAMA3_WORDS, True, True),
        ("glm4moe", "glm4", LLAMA3_WORDS, False, True),
        ("smollm3", "smaug-bpe", LLAMA3_WORDS, False, True),
        ("olmo2", "dbrx", LLAMA3_WORDS, False, False),
        ("granitemoe", "refact", GPT2_WORDS, False, False),
        ("granite", "granite-docling", GPT2_WORDS, False, False),
        ("llama", "minicpm5", "I|'M| camelCase|'s|  |123|456|7| a世界| (|x|):\n|/y", False, True),
        (
            "llama",
            "pixtral",
            "I|'M| camel|Case|'s| | |1|2|3|4|5|6|7| a世界| (|x|):\n/|y",
            True,
            True,
        ),
        (
            "llama",
            "tekken-num3",
            "I|'M| camel|Case|'s| | |1|234|567| a世界| (|x|):\n/|y",
            True,
            True,
        ),
        (
            "llama",
            "deepseek-v3",
            "I|'M| camelCase|'s|  |123|456|7| a|世界| (|x|):\n|/y",
            False,
            False,
        ),
        ("gpt-oss", "gpt-4o", "I'M| camel|Case's| | |123|456|7| a世界| (|x|):\n/|y", False, False),
    ],
)
def test_pre_tokenizers(architecture, name, words, adds_bos, whole_words):
    backend = read_vocabulary(metadata(architecture, pre=name), "test").backend
    spans = [span for _, span in backend.pre_tokenizer.pre_tokenize_str(SAMPLE)]
    assert "|".join(SAMPLE[start:end] for start, end in spans) == words
    ids = backend.encode("hello").ids
    assert (0 in ids, 1 in ids) == (adds_bos, whole_words)


@pytest.mark.parametrize(
    ("values", "words"), [({}, "does not name its pre-tokenizer"), ({"pre": "new"}, "'new'")]
)
def test_a_pre_tokenizer_is_never_guessed(values, words):
    with pytest.raises(ModelError, match=f"{words}.*safetensors"):
        read_vocabulary(metadata(**values), "test")


def test_a_gguf_may_ask_for_composed_characters():
    for nfc in (False, True):
        backend = read_vocabulary(metadata(pre="qwen2", **{"normalizer.nfc": nfc}), "test").backend
        assert (backend.encode("e\u0301").ids == backend.encode("\xe9").ids) == nfc


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ("<|eot_id|> <|end_of_text|> <|eom_id|>", "<|begin_of_text|> </s>"),
        ("<|end|> <|endoftext|>", "<|assistant|>"),
        ("<|return|> <|call|> <|endoftext|>", "<|end|> <|start|>"),
    ],
)
def test_the_tokens_that_end_an_answer_in_a_gguf(ends, others):
    tokens = f"{ends} {others}".split()
    ids = read_end_ids(metadata(tokens=tokens, eos_token_id=0))
    assert {tokens[index] for index in ids} == set(ends.split())


def test_gemma_4_gets_the_bos_that_its_files_do_not_ask_for(tiny_of, tmp_path):
    values = metadata(model="gemma4", add_bos_token=False)
    assert read_vocabulary(values, "test").backend.encode("a").ids[0] == 0

    original = tiny_of("gemma4_text")
    folder, text = copy_of(original, tmp_path), tmp_path / "calibration.txt"
    edit_json(folder / "tokenizer.json", post_processor=None)
    with LLM(folder) as llm:
        for prompt in ("the", "<s>the", [{"role": "user", "content": "the"}]):
            ids = llm.generate(prompt, SamplingParams(max_tokens=1))[0].prompt_token_ids
            assert ids[0] == 1 and ids.count(1) == 1
    text.write_text(FOREIGN_TEXT[:200])
    calibrated = (
        our_logits(model, random_tokens(9), weights="q4", calibration=text)
        for model in (folder, original)
    )
    assert_same_bits(*calibrated)


def test_the_decoders_of_published_tokenizers_are_accepted(tiny_llama, tmp_path):
    folder, byte_level = copy_of(tiny_llama, tmp_path), tokenizers.decoders.ByteLevel()
    gemma = transformers.GemmaTokenizer().backend_tokenizer.decoder
    for decoder in (gemma, byte_level, tokenizers.decoders.Sequence([byte_level])):
        edit_json(folder / "tokenizer.json", decoder=json.loads(decoder.__getstate__()))
        vocabulary = Pretrained(Folder(folder)).vocabulary()
        spelled = Tokenizer(vocabulary.backend, {}).token_bytes(4 + ord("A"))
        assert spelled == (b"A" if decoder is gemma else b"<0x41>")
    edit_json(folder / "tokenizer.json", decoder={"type": "BPEDecoder", "suffix": "</w>"})
    with pytest.raises(ModelError, match="BPEDecoder"):
        LLM(folder)


def test_a_template_that_is_only_in_chat_template_json(tiny_llama, tmp_path):
    folder, other = copy_of(tiny_llama, tmp_path), "{{ messages[0].content }}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": other}))
    assert Pretrained(Folder(folder)).vocabulary().chat_template == TEMPLATE
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    assert Pretrained(Folder(folder)).vocabulary().chat_template == other


def test_a_tokenizer_that_is_only_in_tekken_json(tmp_path):
    gpt2 = tokenizers.Tokenizer.from_file(try_to_load_from_cache(GPT2, "tokenizer.json"))
    ranked = [bytes(map(BYTE_OF.get, gpt2.id_to_token(index))) for index in range(3000)]
    control = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    saved = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
            "default_vocab_size": 2000,
            "default_num_special_tokens": 30,
        },
        "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in ranked],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(control)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(saved))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    text = f"[INST]{SAMPLE}[/INST]{FOREIGN_TEXT[:3000]}<SPECIAL_29></s>"
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = [1, *theirs(text, add_special_tokens=False).input_ids]
    for listed in (saved["special_tokens"], None):  # early files list no control tokens
        edit_json(tmp_path / "tekken.json", special_tokens=listed)
        vocabulary = Pretrained(Folder(tmp_path)).vocabulary()
        ours = Tokenizer(vocabulary.backend, vocabulary.named)
        assert ours.encode(text) == expected and ours.id_of("eos_token") == 2
        assert b"".join(map(ours.token_bytes, expected[1:])) == text.encode()
    edit_json(tmp_path / "tekken.json", drop=["vocab"])
    with pytest.raises(ModelError, match=r"tekken\.json is damaged"):
        Pretrained(Folder(tmp_path)).vocabulary()


@pytest.mark.parametrize("count", [-1, 10**6])
def test_a_tekken_json_with_an_absurd_number_of_control_tokens(tmp_path, count):
    config = {"pattern": ".", "default_vocab_size": 2 * 10**6, "default_num_special_tokens": count}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": []}))
    with pytest.raises(ModelError, match=f"damaged.*{count} control tokens"):
        Pretrained(Folder(tmp_path)).vocabulary()


def test_a_draft_model_may_differ_in_padding_tokens(tiny_llama, tmp_path):
    def padded(folder, size):
        """Pads the vocabulary to the embedding table's size, as llama.cpp's converter does."""

        def pad(writer):
            [fields] = writer.kv_data
            tokens = fields["tokenizer.ggml.tokens"].value
            padding = [f"[PAD{index}]" for index in range(len(tokens), size)]
            fields["tokenizer.ggml.token_type"].value += [5] * len(padding)
            fields["tokenizer.ggml.scores"].value += [-1e4] * len(padding)
            tokens += padding

        return convert(folder, tmp_path / f"{size}.gguf", edit=pad)

    small = padded(tiny_llama, VOCAB)
    large = padded(save_tiny("llama", tmp_path / "large", vocab_size=VOCAB + 40), VOCAB + 40)
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    for target, draft in ((large, small), (small, large), (large, tiny_llama)):
        with LLM(target, draft="off") as llm:
            [expected] = llm.generate("the", params)
        with (
            mock.patch.object(DraftBudget, "is_worth", lambda self, *_: self.rows_left > 0),
            LLM(target, draft=draft) as llm,
        ):
            [result] = llm.generate("the", params)
        assert result.token_ids == expected.token_ids and result.timings.drafted_tokens > 0
