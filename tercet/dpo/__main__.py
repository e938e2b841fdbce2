import sys

from tercet.cli import main

main(["dpo", *sys.argv[1:]])
