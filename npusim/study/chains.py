"""Streams that follow one another: their order, and the deadlines that reach back along them."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np

from npusim.base.errors import InputError, unknown_name
from npusim.engine.state import NEVER
from npusim.networks.model import Lengths
from npusim.serving.after import Selection
from npusim.serving.served import Terms
from npusim.study.deployment import Tenant

_SELECTIONS = 3


def in_chain_order(tenants: Sequence[Tenant]) -> Sequence[Tenant]:
    """Each after those that it follows."""
    if not any(each.stream.after for each in tenants):
        return tenants
    named = {each.name: each for each in tenants}
    for tenant in tenants:
        names, key = [x.stream for x in tenant.stream.after], ("streams", tenant.index, "after")
        for name in (each for each in names if each not in named):
            raise InputError(unknown_name("stream", name, named), key=key)
        if len(set(names)) < len(names):
            raise InputError("name each stream once", key=key)
    graph = {each.name: [x.stream for x in each.stream.after] for each in tenants}
    try:
        return [named[name] for name in TopologicalSorter(graph).static_order()]
    except CycleError as error:
        cycle = error.args[1]
        cause = f"{' → '.join(cycle)} is a cycle, so none of them can start"
        raise InputError(cause, key=("streams", named[cycle[0]].index, "after")) from None


def terms_of(tenants: Sequence[Tenant]) -> dict[int, Terms]:
    """By index. A stream must end early enough for those after it to run in their times alone."""
    terms = {each.index: each.stream.terms for each in tenants}
    last_ps = {at: each.due_ps(0) for at, each in terms.items()}
    """When a request that hasn't started is of no more use."""
    indices = {each.name: each.index for each in tenants}
    for tenant in (each for each in in_chain_order(tenants) if each.stream.after):
        chain = [tenant.index, *(indices[each.stream] for each in tenant.stream.after)]
        warm_up_ps = max(terms[at].warm_up_ps for at in chain)
        terms[tenant.index] = terms[tenant.index]._replace(warm_up_ps=warm_up_ps)
    for tenant in reversed(in_chain_order(tenants)):
        own = terms[tenant.index]
        if tenant.stream.drop_late:
            if last_ps[tenant.index] == NEVER:
                cause = "give it a `deadline`, or give one to a stream that follows it"
                raise InputError(cause, key=("streams", tenant.index, "drop_late"))
            terms[tenant.index] = own._replace(drop_ps=last_ps[tenant.index])
        if tenant.stream.after and own.due_ps(0) < NEVER:
            start_ps = _latest_start_ps(tenant, own)
            for at in (indices[each.stream] for each in tenant.stream.after):
                before = terms[at]
                if min(before.deadline_ps, before.first_token_ps) == NEVER:
                    last_ps[at] = max(last_ps[at] % NEVER, last_ps[tenant.index])
                terms[at] = before._replace(chain_ps=min(before.chain_ps, start_ps))
    return terms


def _latest_start_ps(tenant: Tenant, terms: Terms) -> int:
    model, stream = tenant.model, tenant.stream
    lengths = Lengths(*stream.lengths_for(model).typical) if model.generates else None
    passes = model.passes(stream.batch, lengths)
    limits = (terms.end_ps, passes), (terms.first_token_ps, passes[:1])
    return min(due_ps - tenant.alone.time_ps(own) for due_ps, own in limits if due_ps < NEVER)


def selection(tenant: Tenant, seed: int) -> Selection:
    """Of the requests that all the streams before it end."""
    share = float(np.prod([each.share for each in tenant.stream.after]))
    return Selection(share, np.random.SeedSequence(seed, spawn_key=(tenant.index, _SELECTIONS)))
