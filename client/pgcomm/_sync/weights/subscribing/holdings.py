"""What one rank of a subscriber has received, and where it put that."""

from collections import deque

from pgcomm._sync.weights.destination import Footprint

REMEMBERED = 4  # sets of arrays, such as a model and its spare


class Holdings:
    def __init__(self) -> None:
        self.latest_in_place: int | None = None  # push
        self._places: deque[tuple[int, Footprint]] = deque(maxlen=REMEMBERED)  # by push, the newest first

    def overwrite(self, footprint: Footprint) -> list[int]:
        """Forget the pushes that lie there, and give them."""
        touched = [each for each in self._places if each[1].touches(footprint)]
        for each in touched:
            self._places.remove(each)
        return [push for push, _ in touched]

    def add(self, push: int, footprint: Footprint, in_place: bool) -> None:
        self.latest_in_place = push if in_place else None
        self._places.appendleft((push, footprint))
