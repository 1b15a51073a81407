"""What the dense and the sparse kernels' specs share."""

from dataclasses import dataclass, replace
from pathlib import Path

import cute_schedulers
from cute_core.attention.combine.spec import Combine
from cute_core.attention.invariant.spec import FoldPartials
from cute_core.runtime.spec import ConfiguredSpec

from .config import MlaConfig


@dataclass(frozen=True)
class MlaSpec(ConfiguredSpec):
    config: MlaConfig

    home = __name__

    @property
    def combine(self) -> Combine:
        """The kernel that follows it."""
        kind = FoldPartials if self.config.invariant else Combine
        usual = kind.after(self.arch, self.config.out_dtype, self.config.variant)
        return replace(usual, part_dtype=self.config.partial_dtype)

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return Path(__file__).parent, Path(cute_schedulers.__file__).parent
