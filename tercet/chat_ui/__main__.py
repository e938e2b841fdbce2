import sys

from tercet.cli import main

main(["chat", *sys.argv[1:]])
