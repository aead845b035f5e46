"""The messages from each stage of a pipeline to the next, which a timeout may leave under way."""

from typing import Any

from graphkiln.distributed import waiting


class Relay:
    """Every stage sends one message for each micro-batch, even after it has failed."""

    def __init__(self, objects: Any) -> None:
        self._objects = objects
        self._unread = 0  # messages that the stage before has sent, or will
        self._sending: list[Any] = []
        self._receiving: Any = None

    def receive(self) -> Any:
        """The next message. If the deadline comes first, a later call will discard it."""
        self._unread += 1
        return self._catch_up()

    def send(self, message: object) -> None:
        self._sending.append(self._objects.isend(message, self._objects.rank + 1))

    def flush(self) -> None:
        """Waits until all that was sent has gone."""
        while self._sending:
            waiting.until(lambda: self._sending[0].test()[0])
            del self._sending[0]

    def close(self) -> None:
        """Once every rank has stopped running models."""
        self._catch_up()
        self.flush()

    def _catch_up(self) -> Any:
        message = None
        while self._unread:
            if self._receiving is None:
                matched = waiting.until(lambda: self._objects.improbe(self._objects.rank - 1))
                self._receiving = matched.irecv()
            (message,) = waiting.until(self._arrival)
            self._receiving = None
            self._unread -= 1
        return message

    def _arrival(self) -> list[Any]:
        has_arrived, message = self._receiving.test()
        return [message] if has_arrived else []
