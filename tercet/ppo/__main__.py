import sys

from tercet.cli import main

main(["ppo", *sys.argv[1:]])
