"""Fault profiles: how often, and how, each PE corrupts the partial sums that it writes."""

from npusim.spec import Spec


class FaultProfile(Spec):
    """One kind of fault, with a rate for each PE."""
