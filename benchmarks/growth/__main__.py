import sys

from benchmarks.growth import rows
from benchmarks.harness import show

show(rows(sys.argv[1:]))
