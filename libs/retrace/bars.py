"""Progress of a run that has many stages."""

from typing import Any

from tqdm import tqdm


class Bars:
    """A bar for each stage, on standard error."""

    def __init__(self) -> None:
        self._title = ""
        self._bar: tqdm[Any] | None = None

    def draw(self, title: str, done: int, total: int, loss: float | None, unit: str = "it") -> None:
        if self._bar is None or title != self._title:
            self.close()
            self._title = title
            self._bar = tqdm(None, title, total, unit=unit, initial=done, mininterval=1)
        if loss is not None:
            self._bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
