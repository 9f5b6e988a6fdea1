"""How a model's experts are quantised, in the terms of the named modes."""

import dataclasses
from dataclasses import dataclass

from itfs.formats import FORMATS
from itfs.modes import MODES, Mode


@dataclass(frozen=True)
class Quantization:
    """A named mode, and how a checkpoint departs from it."""

    mode: str
    scales: str | tuple[int, int] | None = None
    a16: bool = False

    @property
    def weights(self) -> str:
        return MODES[self.mode].weights

    @property
    def as_mode(self) -> Mode:
        named = MODES[self.mode]
        return dataclasses.replace(named, scales=self.scales or named.scales, a16=self.a16 or named.a16)

    def __str__(self) -> str:
        mode, row = self.as_mode, FORMATS[self.weights]
        words = [row.name]
        if row.has_scales and not row.only_group:
            match mode.scales:
                case (1, columns):
                    words.append(f"in groups of {columns}")
                case (rows, columns):
                    words.append(f"in {rows} x {columns} blocks")
                case _:
                    words.append(f"by {mode.scales}")
        words += ["with zero points"] * mode.zero_point + ["with 16-bit activations"] * mode.a16
        if self.mode != row.name and mode == MODES[self.mode]:
            words.append(f"({self.mode})")  # as --quant names it
        return " ".join(words)
