"""Reads the files in which sentence-transformers records how a model embeds or reranks."""

import logging
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, cast, get_args

from firstword.checkpoint.pipeline import (
    QWEN3_RERANKER_FRAME,
    ChatFormat,
    Dense,
    Pipeline,
    TextPooling,
)
from firstword.checkpoint.safetensors import has_output_layer, read_header
from firstword.checkpoint.settings import Settings
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError
from firstword.files import read_json

log = logging.getLogger("firstword")

_ENCODERS = (
    "bert",
    "camembert",
    "distilbert",
    "modernbert",
    "mpnet",
    "nomic_bert",
    "roberta",
    "xlm-roberta",
)
_DECODERS_THAT_ENCODE = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")
_OLDER_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS = ("identity", "tanh", "gelu", "relu", "silu", "sigmoid")
_CONFIG_KINDS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_NO_LIMIT = 1 << 24  # a tokenizer without a limit records an enormous one
_Modules = list[tuple[str, str]]  # the class name and the folder of each


def read_pipeline(source: Source, config: dict[str, Any]) -> Pipeline | None:
    """Says how the model embeds or reranks, or returns None if it only generates text."""
    family, settings = config.get("model_type"), Settings(config, f"config.json of {source.name}")
    is_plain_decoder = family in _DECODERS_THAT_ENCODE
    is_encoder = (
        family in _ENCODERS
        or config.get("use_bidirectional_attention") in (True, "all")
        or (is_plain_decoder and config.get("is_causal") is False)
    )
    try:
        modules = _modules(source)
    except ModelError as error:
        if is_encoder:
            raise
        log.warning("%s It is ignored.", error)
        modules = []
    kinds, classes = [kind for kind, _ in modules], str(config.get("architectures"))
    # A decoder that brings its own code may attend in ways that its config does not show.
    may_encode = is_encoder or (is_plain_decoder and "auto_map" not in config)
    if "LogitScore" in kinds and not is_encoder:
        pipeline = _judge(source, modules)
    elif may_encode and "Pooling" in kinds:
        generates = not is_encoder and "ForCausalLM" in classes and has_output_layer(source)
        pipeline = replace(_embedder(source, modules), generates=generates)
    elif may_encode and "ForSequenceClassification" in classes:
        _require_kinds(source, kinds[1:], allowed=())
        pipeline = _classifier(settings)
    elif is_encoder:
        _require_kinds(source, kinds[1:], allowed=())
        log.warning("%s has no modules.json with a pooling, so it takes the mean.", source.name)
        pipeline = Pipeline(task="embed")
    elif family == "qwen3" and "qwen3-reranker" in source.name.lower():
        return Pipeline(task="rerank", generates=True, frame=QWEN3_RERANKER_FRAME)
    else:
        return None
    return _with_text_settings(source, settings, pipeline)


def dense_tensors(source: Source, pipeline: Pipeline) -> dict[str, StoredTensor]:
    remedy = "Pickled .bin weights are not read: save the model again with sentence-transformers."
    renamed = (
        replace(tensor, name=f"{folder}.{tensor.name}")
        for folder in (dense.name.removesuffix(".linear") for dense in pipeline.dense)
        for tensor in read_header(source.get(f"{folder}/model.safetensors", remedy))
    )
    return {tensor.name: tensor for tensor in renamed}


def _modules(source: Source) -> _Modules:
    path = source.find("modules.json")
    listed = read_json(path) if path else []
    try:
        modules = [(str(each["type"]).rpartition(".")[2], str(each["path"])) for each in listed]
    except (TypeError, LookupError):
        raise ModelError(f"{path} must list modules, each with a type and a path.") from None
    for _, folder in modules:
        if PurePosixPath(folder).is_absolute() or ".." in PurePosixPath(folder).parts:
            raise ModelError(f"{path} names a module outside the model's folder: {folder!r}.")
    return modules


def _require_kinds(source: Source, kinds: list[str], allowed: tuple[str, ...]) -> None:
    for kind in kinds:
        if kind not in allowed:
            raise ModelError(
                f"modules.json of {source.name} has the module {kind!r} where it is not supported. "
                "An embedding model needs Transformer and Pooling, then any Dense, then Normalize."
            )


def _settings(source: Source, filename: str, required: bool = False) -> Settings:
    if required:
        source.get(filename, "Download the whole model, with its subfolders.")
    return Settings(source.optional_json(filename), f"{filename} of {source.name}")


def _embedder(source: Source, modules: _Modules) -> Pipeline:
    normalize = modules[-1][0] == "Normalize"
    kinds, rest = [kind for kind, _ in modules], modules[2 : -1 if normalize else None]
    _require_kinds(source, kinds[:1], allowed=("Transformer",))
    _require_kinds(source, kinds[1:2], allowed=("Pooling",))
    _require_kinds(source, [kind for kind, _ in rest], allowed=("Dense",))
    pooling = _settings(source, f"{modules[1][1]}/config.json", required=True)
    return Pipeline(
        task="embed",
        pooling=_pooling_mode(pooling),
        pools_prompt=pooling.flag("include_prompt", True),
        dense=tuple(_dense(source, folder) for _, folder in rest),
        normalize=normalize,
    )


def _pooling_mode(settings: Settings) -> TextPooling:
    older = [mode for key, mode in _OLDER_POOLING_KEYS.items() if settings.get(key)]
    given = settings.get("pooling_mode", older or "mean")
    mode = given[0] if isinstance(given, list) and len(given) == 1 else given
    if mode not in get_args(TextPooling):
        modes = ", ".join(get_args(TextPooling))
        settings.refuse(f"the pooling {mode!r:.80} is not supported. One of these is: {modes}.")
    return cast(TextPooling, mode)


def _class_name(path: object) -> str:
    """Gives "tanh" for "torch.nn.modules.activation.Tanh"."""
    return str(path).rpartition(".")[2].lower()


def _dense(source: Source, folder: str) -> Dense:
    settings = _settings(source, f"{folder}/config.json", required=True)
    activation = _class_name(settings.get("activation_function", "Tanh"))
    if activation not in _DENSE_ACTIVATIONS:
        settings.refuse(f"the activation {activation!r:.40} is not supported.")
    if settings.get("use_residual"):
        settings.refuse("use_residual is not supported.")
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key, "sentence_embedding") != "sentence_embedding":
            settings.refuse("only a dense layer on the pooled vector is supported.")
    return Dense(
        name=f"{folder}.linear",
        inputs=settings.size("in_features"),
        outputs=settings.size("out_features"),
        bias=settings.flag("bias", True),
        activation=activation,
    )


def _classifier(config: Settings) -> Pipeline:
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.size("num_labels", 2)
    if count != 1:
        config.refuse(f"it is a classifier with {count} labels, but a reranker gives one score.")
    return Pipeline(task="rerank")


def _judge(source: Source, modules: _Modules) -> Pipeline:
    """Reads a language model that reranks by its logits for "yes" and "no"."""
    folder = next(folder for kind, folder in modules if kind == "LogitScore")
    settings = _settings(source, f"{folder}/config.json", required=True)
    ids = map(settings.get, ("true_token_id", "false_token_id"))
    known = tuple(token for token in ids if type(token) is int and token >= 0)
    return Pipeline(task="rerank", generates=True, answer_ids=known)


def _with_text_settings(source: Source, config: Settings, pipeline: Pipeline) -> Pipeline:
    names = (f"sentence_{kind}_config.json" for kind in _CONFIG_KINDS)
    transformer = _settings(source, next(filter(source.find, names), "sentence_bert_config.json"))
    tokenizer = _settings(source, "tokenizer_config.json")
    whole = _settings(source, "config_sentence_transformers.json")
    prompts = whole.get("prompts", {})
    if not isinstance(prompts, dict) or not all(
        isinstance(p, str | None) for p in prompts.values()
    ):
        whole.refuse("prompts must map names to texts.")
    default_name = whole.get("default_prompt_name")
    if default_name not in (None, *prompts):
        whole.refuse(f"default_prompt_name is {default_name!r:.40}, but no prompt has that name.")
    return replace(
        pipeline,
        max_tokens=_max_tokens(transformer, tokenizer),
        truncates_start=tokenizer.get("truncation_side") == "left",
        dimensions=whole.count("truncate_dim", 0) or None,
        lowercase=transformer.flag("do_lower_case", False),
        prompts={name: prompt or "" for name, prompt in prompts.items()},
        default_prompt_name=default_name,
        chat_format=_chat_format(transformer),
        sigmoid=_has_sigmoid(config, whole),
    )


def _max_tokens(transformer: Settings, tokenizer: Settings) -> int | None:
    texts = transformer.section("processing_kwargs").section("text")
    if limit := texts.count("max_length", 0) or transformer.count("max_seq_length", 0):
        return limit
    limit = tokenizer.get("model_max_length")
    return limit if type(limit) is int and 0 < limit < _NO_LIMIT else None


def _chat_format(transformer: Settings) -> ChatFormat | None:
    modalities, processing = map(transformer.section, ("modality_config", "processing_kwargs"))
    if not modalities.get("message"):
        return None
    processing.section("chat_template")  # this checks that it is an object
    return ChatFormat(
        variables={"add_generation_prompt": False, **processing.get("chat_template", {})},
        has_parts=modalities.section("message").get("format") == "structured",
    )


def _has_sigmoid(config: Settings, whole: Settings) -> bool:
    # Three generations of the library have each kept a reranker's activation in another place.
    path = (
        whole.get("activation_fn")
        or config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    if _class_name(path) not in ("sigmoid", "identity"):
        config.refuse(f"the activation {path!r:.80} on its score is not supported.")
    return _class_name(path) == "sigmoid"
