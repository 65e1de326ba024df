"""A Worker's stand-in for a subject that cannot leave the caller's process. It has no time limits."""

from typing import Any

from hotlap.search.worker import WorkerError
from hotlap.search.worker_main import describe_failure


class InProcess:
    alive = True

    def host(self, factory: Any, *arguments: Any, timeout: float | None = None) -> "InProcess":
        self._hosted, self.alive = self._guarded(factory, arguments), True
        return self

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        return self._guarded(getattr(self._hosted, method), arguments)

    @staticmethod
    def _guarded(function: Any, arguments: tuple[Any, ...]) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise WorkerError(*describe_failure(error)) from error

    def close(self) -> None:
        self._hosted, self.alive = None, False

    def __enter__(self) -> "InProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
