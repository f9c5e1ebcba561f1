"""Makes layers under the config keys and tensor names that Llama gave to most later families."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from firstword.checkpoint.settings import Settings
from firstword.graph.caches import Convolution, KVCache
from firstword.graph.ops.routing import Route, SigmoidRoute
from firstword.graph.tracer import Rope
from firstword.graph.weights import Filter, Matrix, Vector
from firstword.models.decoder import MAX_HEAD_DIM, MAX_LAYERS, Decoder
from firstword.models.layers import (
    Attention,
    Chain,
    Experts,
    GatedMLP,
    Layer,
    Linear,
    Residual,
    RMSNorm,
    Rotate,
)
from firstword.models.rope import extended_context

FULL, SLIDING = "full_attention", "sliding_attention"
_MAX_EXPERTS_IN_ALL = 1 << 16


class Parts:
    """Makes layers from a config. With `plus_one`, norms store their gains minus one."""

    def __init__(self, config: Settings, plus_one: bool = False) -> None:
        self.config, self._plus_one = config, plus_one
        self.width = config.size("hidden_size")
        self.layers = range(config.size("num_hidden_layers", most=MAX_LAYERS))
        self.heads = config.size("num_attention_heads", most=1024)
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        if self.heads % self.kv_heads:
            config.refuse("num_attention_heads must be a multiple of num_key_value_heads.")
        self.head_dim = config.size("head_dim", self.width // self.heads, most=MAX_HEAD_DIM)
        self.context = config.size("max_position_embeddings", 2048)
        self.max_context = extended_context(config, self.context)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.activation = config.activation("hidden_act", "silu")

    def window(self) -> int:
        """The sliding window in tokens. It is 0 if there is none, or if no text can outgrow it."""
        window = self.config.size("sliding_window") if self.config.get("sliding_window") else 0
        return window if window < self.max_context else 0

    def windows(self, slides: Callable[[int], bool]) -> list[int]:
        """Gives each layer's window. Unless the config lists them, `slides` says which have one."""
        usual = [SLIDING if slides(layer) else FULL for layer in self.layers]
        kinds = self.config.listed("layer_types", usual, (FULL, SLIDING))
        return [self.window() if kind == SLIDING else 0 for kind in kinds]

    def norm(self, name: str, width: int | None = None) -> RMSNorm:
        weight = Vector(
            f"{name}.weight", width or self.width, adjust="plus_one" if self._plus_one else None
        )
        return RMSNorm(weight, self.epsilon)

    def attention(
        self, layer: int, rope: Rope | None, window: int = 0, normed: bool = False
    ) -> Attention:
        name, bias = f"model.layers.{layer}.self_attn", self.config.flag("attention_bias", False)
        on_query, on_key = (
            Chain(
                self.norm(f"{name}.{norm}", self.head_dim) if normed else None,
                Rotate(rope) if rope else None,
            )
            for norm in ("q_norm", "k_norm")
        )
        return Attention(
            query=Linear.named(f"{name}.q_proj", self.width, self.heads * self.head_dim, bias),
            key=Linear.named(f"{name}.k_proj", self.width, self.kv_heads * self.head_dim, bias),
            value=Linear.named(f"{name}.v_proj", self.width, self.kv_heads * self.head_dim, bias),
            out=Linear.named(f"{name}.o_proj", self.heads * self.head_dim, self.width, bias),
            cache=KVCache(layer, self.kv_heads, self.head_dim, window=window),
            scale=1 / math.sqrt(self.head_dim),
            on_query=on_query,
            on_key=on_key,
        )

    def mlp(self, layer: int, part: str = "mlp", inner: int | None = None) -> GatedMLP:
        name, bias = f"model.layers.{layer}.{part}", self.config.flag("mlp_bias", False)
        inner = inner or self.config.size("intermediate_size")
        return GatedMLP(
            gate=Linear.named(f"{name}.gate_proj", self.width, inner, bias),
            up=Linear.named(f"{name}.up_proj", self.width, inner, bias),
            down=Linear.named(f"{name}.down_proj", inner, self.width, bias),
            activation=self.activation,
        )

    def convolution(
        self, name: str, *, channels: int, taps: int, bias: bool, silu: bool = False
    ) -> Convolution:
        if taps < 2:
            self.config.refuse("a convolution needs at least two taps.")
        return Convolution(
            filter=Filter(f"{name}.weight", channels, taps=taps),
            bias=Vector(f"{name}.bias", channels) if bias else None,
            silu=silu,
        )

    def small_linear(self, name: str, outputs: int, bias: bool = False) -> Linear:
        """Makes a small projection, such as a router. It steers large ones, so it keeps floats."""
        linear = Linear.named(name, self.width, outputs, bias)
        return replace(linear, weight=replace(linear.weight, keep_floats=True))

    def expert_count(self) -> int:
        keys = filter(self.config.get, ("n_routed_experts", "num_local_experts"))
        most = _MAX_EXPERTS_IN_ALL // len(self.layers)
        return self.config.size(next(keys, "num_experts"), most=most)

    def experts(
        self, name: str, inner: int, *, normalize: bool = True, bias: bool = False, width: int = 0
    ) -> Experts:
        """Makes a router and its experts. `width` is theirs, if it is not the hidden size."""
        count, width = self.expert_count(), width or self.width

        def each(part: str, inputs: int, outputs: int) -> list[Linear]:
            names = (f"{name}.experts.{index}.{part}" for index in range(count))
            return [Linear.named(each, inputs, outputs, bias) for each in names]

        return Experts(
            router=self.small_linear(f"{name}.gate", count, bias),
            routing=Route(self.config.size("num_experts_per_tok", most=count), normalize),
            gates=each("gate_proj", width, inner),
            ups=each("up_proj", width, inner),
            downs=each("down_proj", inner, width),
            activation=self.activation,
        )

    def sigmoid_routing(self, name: str) -> SigmoidRoute:
        config, count = self.config, self.expert_count()
        groups = config.size("n_group", 1, most=max(1, count // 2))
        if count % groups:
            config.refuse("n_group must divide the number of experts.")
        kept_groups = config.size("topk_group", 1, most=groups)
        return SigmoidRoute(
            choices=config.size("num_experts_per_tok", most=count // groups * kept_groups),
            normalize=config.flag("norm_topk_prob", True),
            biases=Vector(f"{name}.gate.e_score_correction_bias", count),
            groups=groups,
            kept_groups=kept_groups,
            gain=config.number("routed_scaling_factor", 1),
        )

    def block(self, layer: int, attention: Layer, mlp: Layer) -> Chain:
        name = f"model.layers.{layer}"
        return Chain(
            Residual(self.norm(f"{name}.input_layernorm"), attention),
            Residual(self.norm(f"{name}.post_attention_layernorm"), mlp),
        )

    def decoder(self, blocks: Sequence[Layer]) -> Decoder:
        vocab_size = self.config.size("vocab_size")
        return Decoder(
            embedding=Matrix("model.embed_tokens.weight", vocab_size, columns=self.width),
            blocks=blocks,
            final_norm=self.norm("model.norm"),
            tied=self.config.flag("tie_word_embeddings", False),
            max_context=self.max_context,
            image_vectors=self.config.count("image_vectors", 0),
        )
