"""A build in a process of its own, to be killed: `python -m support.crashing STORE RECIPE`."""

import json
import sys

from support.building import build_recipe

if __name__ == "__main__":
    print("ready", flush=True)
    build_recipe(sys.argv[1], json.loads(sys.argv[2]))
