"""Embedding models and rerankers: real ones, and tiny ones saved by sentence-transformers."""

import json

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

from firstword import LLM
from support.checkpoints import LLAMA, VOCAB, add_tokenizer, edit_json, randomize

MINI = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDERS = (
    MINI,
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
)
TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "",
    "  Größe, naïve CAFÉ \n\tand ﬁne ",
    "東京は日本の首都です。",
    "I ❤️ emoji 🙂👩‍👩‍👧",
    "A text that goes on, and on, until it is past the limit. " * 60,
]

_BERT = {
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 302,
}
_DECODER = LLAMA | {"max_position_embeddings": 300}
# Each has its config's settings, and its pooling.
ENCODERS = {
    "bert": (_BERT, "cls"),
    "roberta": (_BERT | {"type_vocab_size": 1}, "max"),
    "xlm-roberta": (_BERT | {"type_vocab_size": 1}, "mean"),
    "camembert": (_BERT | {"type_vocab_size": 1}, "mean_sqrt_len_tokens"),
    "distilbert": (
        {"dim": 72, "hidden_dim": 150, "n_layers": 2, "n_heads": 3, "max_position_embeddings": 300},
        "mean",
    ),
    "mpnet": (_BERT, "mean"),
    "modernbert": (_BERT | {"num_hidden_layers": 4, "local_attention": 40}, "cls"),
    "nomic_bert": (_BERT, "mean"),
    "qwen3": (_DECODER, "lasttoken"),
    "gemma3_text": (
        _DECODER
        | {"use_bidirectional_attention": True, "sliding_window": 96, "sliding_window_pattern": 2}
        | {"query_pre_attn_scalar": 20},
        "mean",
    ),
}
_DECODERS = ("qwen3", "gemma3_text")


def local(repo):
    """The folder of a downloaded model, so that sentence-transformers asks the hub nothing."""
    return hf_hub_download(repo, "config.json").removesuffix("/config.json")


def word_pieces():
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["the", "and", "on", "text", ".", ","]
    return ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *letters, *(f"##{x}" for x in letters), *words]


def _add_word_piece(folder, has_types):
    backend = tokenizers.BertWordPieceTokenizer({x: i for i, x in enumerate(word_pieces())})
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "[PAD]",
        "sep_token": "[SEP]",
    }
    config["model_input_names"] = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_transformer(family, folder, kind="AutoModel", **overrides):
    import transformers

    ids = {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 1}
    settings = {"vocab_size": VOCAB} | ids | ENCODERS[family][0] | overrides
    config = transformers.AutoConfig.for_model(family, **settings)
    randomize(getattr(transformers, kind).from_config(config)).save_pretrained(folder)
    if family in _DECODERS:
        add_tokenizer(folder)
        plain = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<unk>"}
        edit_json(folder / "tokenizer_config.json", ["chat_template"], **plain)
    else:
        _add_word_piece(folder, has_types=family in ("bert", "nomic_bert"))
    edit_json(folder / "tokenizer_config.json", model_max_length=300)
    return folder


def save_embedder(family, folder, *, dense=(), pooling=None, include_prompt=True, **whole):
    """`dense` has the keywords of each dense layer, and `whole` those of the whole model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(save_transformer(family, folder / "source")))
    mode = pooling or ENCODERS[family][1]
    layers = [first, modules.Pooling(first.get_embedding_dimension(), mode, include_prompt)]
    layers += [*(randomize(modules.Dense(**each)) for each in dense), modules.Normalize()]
    SentenceTransformer(modules=layers, **whole).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def save_reranker(family, folder, **overrides):
    kind = "AutoModelForSequenceClassification"
    return save_transformer(family, folder, kind, num_labels=1, **overrides)


def our_vectors(model, texts=TEXTS, prompt_name=None, **options):
    with LLM(model, **{"weights": "full"} | options) as llm:
        return llm.embed(texts, truncate=True, prompt_name=prompt_name)


def their_vectors(model, texts=TEXTS, **settings):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model)).encode(texts, batch_size=1, **settings)


def our_scores(model, query, documents=TEXTS, **options):
    with LLM(model, **{"weights": "full"} | options) as llm:
        return scores_in_order(llm.rerank(query, documents))


def scores_in_order(results):
    return np.array([each.score for each in sorted(results, key=lambda each: each.index)])


def their_scores(model, query, documents=TEXTS):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(model)).predict([(query, each) for each in documents], batch_size=1)


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def assert_same_vectors(ours, expected):
    assert ours.dtype == np.float32 and ours.shape == expected.shape
    assert cosines(ours, expected).min() > 0.99999
    lengths = (np.linalg.norm(each, axis=-1) for each in (ours, expected))
    np.testing.assert_allclose(*lengths, rtol=1e-3)
