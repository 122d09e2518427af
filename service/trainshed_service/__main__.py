"""`python -m trainshed_service [serve | node]`. With no command it serves."""

import sys

from trainshed_service.cli import main

main(sys.argv[1:])
