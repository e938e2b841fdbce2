import sys

from tercet.cli import main

main(["reward-model", *sys.argv[1:]])
