from collections.abc import Callable, Sequence
from enum import Enum

from firstword.arrays import Bytes, Floats
from firstword.step import Draw

_Sample = tuple[int, float, list[tuple[int, float]]]

LANES: int
GROUP: int
GROUP_BYTES: int
MAX_HEAD_DIM: int
MAX_ROWS: int
MAX_EXPERTS: int
MAX_STATE_DIM: int
MAX_TAPS: int
LAYOUTS: list[str]

def page_bytes(format: str, head_dim: int, /) -> int: ...
def state_floats(key_dim: int, value_dim: int, taps: int, /) -> int: ...
def runnable_isas() -> list[Isa]: ...

class Part(Enum):
    whole = ...
    wide = ...
    narrow = ...
    none = ...

class Isa:
    @property
    def name(self) -> str: ...
    def digest(self) -> int: ...
    def read_seconds(self, data: Bytes, threads: int) -> float: ...
    def multiply_adds_per_second(self, bits: int, threads: int) -> float: ...
    def pack(
        self, rows: Bytes, type: str, layout: str, importance: Floats | None, panels: Bytes
    ) -> bool: ...
    def sample(self, logits: Floats, draw: Draw) -> _Sample: ...

class Matrix:
    def __init__(self, layout: str, rows: int, columns: int, panels: Bytes) -> None: ...

class Pages:
    def __init__(
        self,
        array: Bytes,
        head_dim: int,
        keys: str,
        values: str,
        window: int,
        cache_group: int,
        bidirectional: bool = False,
        sees_images: bool = False,
    ) -> None: ...

class ThreadPool:
    def __init__(self, threads: int) -> None: ...
    @property
    def threads(self) -> int: ...
    @property
    def is_taken(self) -> bool: ...

class Program:
    def __init__(self, isa: Isa, pool: ThreadPool, max_rows: int, max_logit_rows: int) -> None: ...
    def row_op(
        self,
        name: str,
        inputs: Sequence[Floats],
        attribute: Callable[[str], object],
        out: Floats | Bytes,
    ) -> None: ...
    def store_kv(self, keys: Floats, values: Floats, cache: Pages) -> None: ...
    def attend(
        self,
        queries: Floats,
        cache: Pages,
        scale: float,
        soft_cap: float,
        sinks: Floats | None,
        distance_biases: Floats | None,
        out: Floats,
    ) -> None: ...
    def matmul(
        self, x: Floats | Bytes, matrix: Matrix, bias: Floats | None, out: Floats
    ) -> None: ...
    def scatter(self, x: Bytes, routes: Floats, experts: int, out: Bytes) -> None: ...
    def experts(
        self,
        x: Floats | Bytes,
        matrices: Sequence[Matrix],
        biases: Sequence[Floats],
        routes: Floats,
        out: Floats,
    ) -> None: ...
    def combine(self, x: Floats, routes: Floats, experts: int, out: Floats) -> None: ...
    def move_heads(
        self, wide: Floats, narrow: Floats, routes: Floats, joins: bool, experts: int = 0
    ) -> None: ...
    def convolve(
        self,
        x: Floats,
        filter: Floats,
        bias: Floats | None,
        silu: bool,
        states: Floats,
        cache_group: int,
        out: Floats,
    ) -> None: ...
    def scan(
        self,
        xbc: Floats,
        steps: Floats,
        rates: Floats,
        biases: Floats,
        skips: Floats,
        groups: int,
        states: Floats,
        cache_group: int,
        out: Floats,
    ) -> None: ...
    def delta_net(
        self,
        qkv: Floats,
        forgetting: Floats,
        writing: Floats,
        filter: Floats,
        rates: Floats,
        biases: Floats,
        key_heads: int,
        tiled: bool,
        states: Floats,
        cache_group: int,
        out: Floats,
    ) -> None: ...
    def select(self, x: Floats, out: Floats) -> None: ...
    def pooling(self, x: Floats, mode: str, out: Floats) -> None: ...
    def sample(self, logits: Floats) -> None: ...
    def start_piece(self) -> None: ...
    def start_stage(self, fanout: int, /) -> None: ...
    def run(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        row_offsets: Sequence[int],
        tables: Sequence[Sequence[Sequence[int]]],
        logit_rows: Sequence[int],
        draws: Sequence[Draw],
        token_types: Sequence[int] = (),
        adapters: Sequence[int] = (),
        rows_ahead: Sequence[int] = (),
        part: Part = ...,
        waits: bool = True,
        /,
    ) -> None: ...
    def wait(self) -> None: ...
    def advance(self, seconds: float, /) -> bool: ...
    def mark_narrowing(self) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def run_head(self, logit_rows: Sequence[int], draws: Sequence[Draw], /) -> None: ...
    def take_samples(self) -> list[_Sample]: ...
    def stage_tiles(self) -> list[int]: ...
    def stage_seconds(self) -> list[float]: ...
