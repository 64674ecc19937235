"""Gives a stream the requests that other sources have ended: along a chain, or after a prompt."""

from collections.abc import Callable, Sequence

from npusim.serving.lengths import RequestLengths
from npusim.serving.queueing import QueueSource
from npusim.serving.source import Follower


class Handover:
    """The stream's replicas take them in turn."""

    def __init__(
        self, sources: Sequence[QueueSource], awaited: int, is_taken: Callable[[int], bool]
    ) -> None:
        """A request arrives when so many streams have ended theirs of the same number."""
        self.sources, self._awaited, self._is_taken = sources, awaited, is_taken
        self._under_way: dict[int, tuple[int, int]] = {}
        self._given = 0

    def __call__(self, request: int, began_ps: int, now_ps: int) -> None:
        if not self._is_taken(request):
            return
        ended, earliest_ps = self._under_way.pop(request, (0, began_ps))
        began_ps = min(began_ps, earliest_ps)
        if ended + 1 < self._awaited:
            self._under_way[request] = ended + 1, began_ps
            return
        self.sources[self._given % len(self.sources)].receive(request, began_ps, now_ps)
        self._given += 1


def after_prompt(
    prompting: Sequence[QueueSource], decoding: Sequence[QueueSource], lengths: RequestLengths
) -> None:
    """A request of one token ends with its prompt, and any that follow the stream hear so."""

    def waiting() -> float:
        return sum(each.waiting for each in decoding) / len(prompting)

    def is_over(request: int) -> bool:
        return lengths.of(request)[1] == 1

    later = [_Only(is_over, each) for each in decoding[0].followers]
    handover = Handover(decoding, 1, lambda request: not is_over(request))
    for source in prompting:
        source.followers, source.waiting_later = [handover, *later], waiting


class _Only:
    def __init__(self, is_taken: Callable[[int], bool], follower: Follower) -> None:
        self._is_taken, self._follower, self.sources = is_taken, follower, follower.sources

    def __call__(self, request: int, began_ps: int, now_ps: int) -> None:
        if self._is_taken(request):
            self._follower(request, began_ps, now_ps)
