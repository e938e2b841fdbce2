import sys

from tercet.cli import main

main(["sft", *sys.argv[1:]])
