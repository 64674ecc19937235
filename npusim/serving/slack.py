"""How long a pass of a language model can wait, by the deadlines of all its stream's requests.

A pass must end before any request would be late even if the passes after it ran back to back. That
request may be in the pass, or still wait for a seat.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from npusim.engine.queues import Slack
from npusim.engine.state import NEVER
from npusim.serving.batching import Composer, Pass
from npusim.serving.served import Terms

_Limit = tuple[float, int]
"""The latest end that one deadline leaves the pass, and that deadline's length."""
_WATCHED_REQUESTS = 8


class SlackFinder:
    def __init__(
        self,
        terms: Terms,
        composer: Composer,
        arrival_ps: Callable[[int], int],
        first_token_ps: Callable[[int], int],
    ) -> None:
        """The last two are asked about requests. A first token that is yet to come gives 0."""
        self._terms = terms._replace(first_token_ps=NEVER) if composer.arrives_cached else terms
        self._composer = composer
        self._arrival_ps, self._first_token_ps = arrival_ps, first_token_ps
        self._stages = len(composer.stages)
        self._reading_ps, self._making_ps = (x * self._stages for x in composer.token_costs_ps())

    def of(
        self, one: Pass, cost_ps: int, queue: Sequence[int], since_ps: int, now_ps: int
    ) -> Slack:
        """For a pass that takes about `cost_ps` in a stage. It counts from `since_ps`."""
        terms, composer = self._terms, self._composer
        unread = composer.unread(one.carried)
        if not (one.prompted or unread):
            self._making_ps = cost_ps * self._stages / composer.tokens_in_round
        counts = [(each, composer.lengths_of(each)[1], 0) for each in one.finished]
        counts += composer.tokens_so_far(one.carried) if one.carried else ()
        limits: list[_Limit] = [(NEVER, min(terms.due_ps(0), terms.token_ps))]
        works_ps, on_pace_ps = [], NEVER
        for request, given, owed in counts:
            prompt_ps = unread.get(request, 0) * self._reading_ps
            works_ps.append(work_ps := prompt_ps + (owed - (not given)) * self._making_ps)
            if terms.token_ps < NEVER and (first_ps := self._first_token_ps(request)):
                allowed_ps = max(1, given + owed - 1) * terms.token_ps
                limits.append((first_ps + allowed_ps - work_ps, allowed_ps))
                on_pace_ps = min(on_pace_ps, first_ps + (given - 1) * terms.token_ps - since_ps)
            is_answered = given and request not in one.prompted
            if terms.end_ps < NEVER or not is_answered:
                limits += self._from_arrival(request, None if is_answered else prompt_ps, work_ps)
        if queue:
            seat_ps = (max if composer.batching.kind == "dynamic" else min)(works_ps)
            has_seat = unread and len(counts) < composer.batching.size
            limits += self._waiting(queue, 0 if has_seat else seat_ps, now_ps + cost_ps)
        latest_ps, allowed_ps = min(limits)
        return Slack(
            int(latest_ps) - since_ps if latest_ps < NEVER else NEVER, allowed_ps, on_pace_ps
        )

    def _waiting(self, queue: Sequence[int], seat_ps: float, soonest_ps: int) -> Iterator[_Limit]:
        """Each waits for the prompts ahead of it, and for the tokens of whole batches.

        Behind the first, only those count that can still be on time.
        """
        for ahead, request in enumerate(islice(queue, _WATCHED_REQUESTS)):
            seq, new_tokens = self._composer.lengths_of(request)
            prompt_ps, tokens_ps = seq * self._reading_ps, (new_tokens - 1) * self._making_ps
            answer_ps = max(self._making_ps, prompt_ps)
            limits = self._from_arrival(
                request, seat_ps + answer_ps, seat_ps + answer_ps + tokens_ps
            )
            yield from (each for each in limits if not ahead or each[0] >= soonest_ps)
            fills_batch = (ahead + 1) % self._composer.batching.size == 0
            seat_ps += (answer_ps + tokens_ps if fills_batch else prompt_ps) / self._stages

    def _from_arrival(
        self, request: int, answer_ps: float | None, end_ps: float
    ) -> Iterator[_Limit]:
        """For a request that has its first token, and ends, so long after the pass."""
        terms = self._terms
        for allowed_ps, work_ps in (terms.first_token_ps, answer_ps), (terms.end_ps, end_ps):
            if allowed_ps < NEVER and work_ps is not None:
                yield self._arrival_ps(request) + allowed_ps - work_ps, allowed_ps
