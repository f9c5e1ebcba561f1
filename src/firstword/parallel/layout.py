"""Which rank does what. Ranks are numbered by replica, then by stage, then within the stage."""

from dataclasses import dataclass

from firstword.config import EngineOptions
from firstword.errors import OptionError

_MAX_RANKS = 1024


@dataclass(frozen=True)
class RankLayout:
    tensor: int  # the ranks that share each layer
    stages: int  # of the pipeline
    replicas: int  # those that decode come first, and then those that prefill

    @classmethod
    def of(cls, options: EngineOptions) -> "RankLayout":
        replicas = options.replicas + options.prefill_replicas
        layout = cls(options.tensor_parallel, options.pipeline_parallel, replicas)
        if layout.size > _MAX_RANKS:
            raise OptionError(f"This layout has {layout.size} ranks. The most is {_MAX_RANKS}.")
        if len(options.hosts) > layout.size:
            raise OptionError(
                f"There are {len(options.hosts)} hosts for {layout.size} ranks. Raise "
                "--tensor-parallel, --pipeline-parallel or --replicas."
            )
        if options.backend != "native":
            raise OptionError("The reference backend runs in one process. Leave out --backend.")
        return layout

    @property
    def replica_size(self) -> int:
        return self.tensor * self.stages

    @property
    def size(self) -> int:
        return self.replicas * self.replica_size

    def ranks_of(self, replica: int) -> range:
        return range(replica * self.replica_size, (replica + 1) * self.replica_size)

    def stage_of(self, rank: int) -> int:
        return rank // self.tensor % self.stages

    def sends_results(self, rank: int) -> bool:
        """Each replica answers through the first rank of its last stage."""
        return rank % self.replica_size == self.replica_size - self.tensor
