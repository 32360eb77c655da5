import argparse
import multiprocessing
import sys
import time
from collections import Counter

from tests import simulation
from tests.simulation.cluster import REQUESTS_PER_RUN, simulate
from tests.simulation.world import Violation, World


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulation",
        description=simulation.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--requests", type=int, default=REQUESTS_PER_RUN)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + -(-options.requests // REQUESTS_PER_RUN))
    started, counts = time.monotonic(), Counter()
    if len(seeds) == 1:
        print(World(options.seed).weather)
        counts = simulate(options.seed)
    else:
        try:
            with multiprocessing.Pool(options.jobs) as pool:
                for more in pool.imap(simulate, seeds, chunksize=10):
                    counts += more
        except Violation as violation:
            sys.exit(str(violation))
    for what, count in counts.most_common():
        print(f"{count:12,}  {what}")
    print(f"No promise was broken in {len(seeds):,} runs, in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
