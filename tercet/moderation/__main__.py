import sys

from tercet.cli import main

main(["moderation", *sys.argv[1:]])
